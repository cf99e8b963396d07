"""The colour that a label has in every picture and file."""

import colorsys


def colour_of(index: int) -> tuple[int, int, int]:
    """Of the label at that place in their order. Hues step by the golden angle, so neighbours differ most."""
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(index * 0.382 % 1, 0.85, 1))
    return red, green, blue

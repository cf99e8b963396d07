"""Which names of labels stand for an organ of which a body has one."""

import re

_SINGLE = (
    "liver|spleen|pancreas|stomach|gallbladder|o?esophagus|trachea|duodenum|rectum|(urinary)?bladder|prostate(gland)?"
    "|uterus|heart|myocardium|myo|lv|rv|aorta|inferiorvenacava|ivc|postcava|brain|brainstem|cerebellum|spinalcord"
    "|mandible|sacrum|sternum"
)
_PAIRED = "kidney|lung|adrenal(gland)?|ventricle|atrium|femur|humerus|hip|scapula|clavic(le|ula)|eye|hippocampus"
_SIDE = "left|right|l|r"


def names_single_organ(name: str) -> bool:
    """Whether the whole name is that of one organ: "liver" and "kidney_left" are, "liver tumour" and "kidney" not."""
    letters = re.sub(r"[\W_]", "", name.casefold())
    return bool(re.fullmatch(f"{_SINGLE}|({_SIDE})({_PAIRED})|({_PAIRED})({_SIDE})", letters))

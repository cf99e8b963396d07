"""The public models that `predict -m NAME` runs: where their weights are, and what their wrappers do around nnU-Net."""

from dataclasses import dataclass, replace

GITHUB = "https://github.com"


@dataclass(frozen=True)
class Location:
    """A folder in which a wrapper keeps its weights: under a variable's value, a Python package, or else the home."""

    folder: str = ""
    variable: str | None = None
    package: str | None = None


@dataclass(frozen=True)
class Family:
    licence: str  # of the weights
    orientation: str  # to which its wrapper turns a scan
    locations: tuple[Location, ...]
    # Its folders are known by a file, relative to the model folder, that matches a pattern.
    signs: tuple[tuple[str, str], ...]
    folds: tuple[str, ...] | None = None  # None: all that it has
    mirror: bool = True


@dataclass(frozen=True)
class Part:
    """One model of nnU-Net, in a zip of its own."""

    address: str  # below GITHUB
    folder: str  # that the zip unpacks to, or "" if its root is the model folder
    labels: tuple[str, ...] = ()  # the names of its values from 1 on; if none, those of its dataset.json


@dataclass(frozen=True)
class PublicModel:
    """The parts' labels are numbered on from one part to the next, and a later part paints over an earlier one."""

    family: Family
    summary: str
    modality: str
    citation: str
    parts: tuple[Part, ...]
    # The wrapper resamples linearly to this spacing, and the mask back by nearest neighbour. None: as the plans say.
    spacing_mm: float | None = None
    overlap: float = 0.5
    locator: "PublicModel | None" = None  # a coarse model with the same labels, which finds the region for --labels


def _both(*names: str) -> list[str]:
    return [f"{name}_{side}" for name in names for side in ("left", "right")]


def _right_first(*names: str) -> list[str]:
    return [f"{name}_{side}" for name in names for side in ("right", "left")]


# fmt: off
_ABDOMEN = ("spleen", *_right_first("kidney"), "gallbladder", "liver", "stomach", "pancreas",
            *_right_first("adrenal_gland"))
_BOWEL = ("small_bowel", "duodenum", "colon", "urinary_bladder", "prostate")
_VEINS = ("inferior_vena_cava", "portal_vein_and_splenic_vein", *_both("iliac_artery", "iliac_vena"))
_GIRDLES = _both("humerus", "scapula", "clavicula", "femur", "hip")
_MUSCLES = _both("gluteus_maximus", "gluteus_medius", "gluteus_minimus", "autochthon", "iliopsoas")
_CT = {
    "Dataset291_TotalSegmentator_part1_organs_1559subj": (
        *_ABDOMEN, "lung_upper_lobe_left", "lung_lower_lobe_left", "lung_upper_lobe_right", "lung_middle_lobe_right",
        "lung_lower_lobe_right", "esophagus", "trachea", "thyroid_gland", *_BOWEL, *_both("kidney_cyst")),
    "Dataset292_TotalSegmentator_part2_vertebrae_1532subj": (
        "sacrum", *(f"vertebrae_{level}{n}" for level, count in zip("SLTC", (1, 5, 12, 7), strict=True)
                    for n in range(count, 0, -1))),
    "Dataset293_TotalSegmentator_part3_cardiac_1559subj": (
        "heart", "aorta", "pulmonary_vein", "brachiocephalic_trunk",
        *_right_first("subclavian_artery", "common_carotid_artery"), *_both("brachiocephalic_vein"),
        "atrial_appendage_left", "superior_vena_cava", *_VEINS),
    "Dataset294_TotalSegmentator_part4_muscles_1559subj": (*_GIRDLES, "spinal_cord", *_MUSCLES, "brain", "skull"),
    "Dataset295_TotalSegmentator_part5_ribs_1559subj": (
        *(f"{rib}_{n}" for rib in _both("rib") for n in range(1, 13)), "sternum", "costal_cartilages"),
}
_MR = {
    "Dataset850_TotalSegMRI_part1_organs_1088subj": (
        *_ABDOMEN, *_both("lung"), "esophagus", *_BOWEL, "sacrum", "vertebrae", "intervertebral_discs", "spinal_cord",
        "heart", "aorta", *_VEINS),
    "Dataset851_TotalSegMRI_part2_muscles_1088subj": (*_GIRDLES, *_MUSCLES, "brain"),
}
# fmt: on


def _released(release: str, labels: dict[str, tuple[str, ...]]) -> tuple[Part, ...]:
    folder = f"wasserth/TotalSegmentator/releases/download/{release}-weights"
    return tuple(Part(f"{folder}/{name}.zip", name, names) for name, names in labels.items())


_TOTAL = Family(
    licence="Apache-2.0",
    orientation="RAS",
    locations=(
        Location(variable="TOTALSEG_WEIGHTS_PATH"),
        Location("nnunet/results", variable="TOTALSEG_HOME_DIR"),
        Location(".totalsegmentator/nnunet/results"),
    ),
    signs=(("plans.json", r'"Dataset\d+_TotalSeg(mentator|MRI)_'), ("../../../../config.json", '"totalseg_id"')),
    folds=("0",),
    mirror=False,
)
_MRSEGMENTATOR = Family(
    licence="Apache-2.0",
    orientation="LPS",
    locations=(Location(variable="MRSEG_WEIGHTS_PATH"), Location("weights", package="mrsegmentator")),
    signs=(("version.json", '"weights_version"'),),
)
_MOOSE = Family(
    licence="CC BY 4.0",
    orientation="RAS",
    locations=(Location("models/nnunet_trained_models", package="moosez"),),
    signs=(("../model_version.json", r"ENHANCE-PET/MOOSE/.*_ras_"),),  # its earlier weights do not say RAS
)

_TOTAL_FAST = PublicModel(
    family=_TOTAL,
    summary="117 structures at 3 mm",
    modality="CT",
    citation="Wasserthal et al., Radiology: Artificial Intelligence 2023, doi:10.1148/ryai.230024",
    parts=_released("v2.0.0", {"Dataset297_TotalSegmentator_total_3mm_1559subj": sum(_CT.values(), ())}),
    spacing_mm=3,
    overlap=0.2,
)
_TOTAL_FASTEST = replace(
    _TOTAL_FAST,
    summary="117 structures at 6 mm",
    parts=_released("v2.0.0", {"Dataset298_TotalSegmentator_total_6mm_1559subj": sum(_CT.values(), ())}),
    spacing_mm=6,
)
_TOTAL_MR_FAST = replace(
    _TOTAL_FAST,
    summary="50 structures at 3 mm",
    modality="MR",
    citation="TotalSegmentator MRI, Radiology, doi:10.1148/radiol.241613",
    parts=_released("v2.5.0", {"Dataset852_TotalSegMRI_total_3mm_1088subj": sum(_MR.values(), ())}),
)
MODELS = {
    "totalsegmentator": replace(
        _TOTAL_FAST,
        summary="117 structures at 1.5 mm",
        parts=_released("v2.0.0", _CT),
        spacing_mm=1.5,
        locator=_TOTAL_FASTEST,
    ),
    "totalsegmentator-fast": _TOTAL_FAST,
    "totalsegmentator-fastest": _TOTAL_FASTEST,
    "totalsegmentator-mr": replace(
        _TOTAL_MR_FAST,
        summary="50 structures at 1.5 mm",
        parts=_released("v2.5.0", _MR),
        spacing_mm=1.5,
        locator=_TOTAL_MR_FAST,
    ),
    "totalsegmentator-mr-fast": _TOTAL_MR_FAST,
    "mrsegmentator": PublicModel(
        family=_MRSEGMENTATOR,
        summary="40 structures of the trunk",
        modality="MR or CT",
        citation="MRSegmentator, arXiv:2405.06463",
        parts=(Part("hhaentze/MRSegmentator/releases/download/v1.2.0/weights.zip", ""),),
    ),
    "moose-organs": PublicModel(
        family=_MOOSE,
        summary="organs",
        modality="CT",
        citation="Shiyam Sundar et al., Journal of Nuclear Medicine 2022, doi:10.2967/jnumed.122.264063",
        parts=(
            Part(
                "ENHANCE-PET/MOOSE/releases/download/moosez-v.3.1.3/clin_ct_organs_ras_07052025.zip",
                "Dataset123_Organs",
            ),
        ),
    ),
}


def find_public(name: object) -> PublicModel | None:
    return MODELS.get(str(name).lower().replace("_", "-"))

"""How each kind of handover predicts: a function from `Inputs` to `Outputs`."""

from autoseg.inference.handovers import base, labels, refinement, region, saliency

PREDICT_BY_KIND = {
    None: base.sweep,
    "labels": labels.predict,
    "mask": labels.predict_as_nnunet,
    "refinement": refinement.predict,
    "region": region.predict,
    "saliency": saliency.predict,
}

"""The papers that a methods paragraph may cite."""

PAPERS = {
    "nnunet": (
        "Isensee F, Jaeger PF, Kohl SAA, Petersen J, Maier-Hein KH. nnU-Net: a self-configuring method for deep "
        "learning-based biomedical image segmentation. Nature Methods 18, 203-211, 2021."
    ),
    "unet": (
        "Ronneberger O, Fischer P, Brox T. U-Net: convolutional networks for biomedical image segmentation. "
        "MICCAI 2015."
    ),
    "resenc": (
        "Isensee F, Wald T, Ulrich C, et al. nnU-Net revisited: a call for rigorous validation in 3D medical image "
        "segmentation. MICCAI 2024."
    ),
    "attention-unet": (
        "Oktay O, Schlemper J, Le Folgoc L, et al. Attention U-Net: learning where to look for the pancreas. MIDL 2018."
    ),
    "uception": (
        "Sanches P, Meyer C, Vigon V, Naegel B. Cerebrovascular network segmentation of MRA images with deep learning. "
        "ISBI 2019."
    ),
    "dual-path": (
        "Kamnitsas K, Ledig C, Newcombe VFJ, et al. Efficient multi-scale 3D CNN with fully connected CRF for accurate "
        "brain lesion segmentation. Medical Image Analysis 36, 61-78, 2017."
    ),
    "triplanar": (
        "Phellan R, Peixinho A, Falcão A, Forkert ND. Vascular segmentation in TOF MRA images of the brain using a "
        "deep convolutional neural network. CVII-STENT and LABELS workshops at MICCAI 2017."
    ),
    "region": (
        "Roth HR, Oda H, Zhou X, et al. An application of cascaded 3D fully convolutional networks for medical image "
        "segmentation. Computerized Medical Imaging and Graphics 66, 90-99, 2018."
    ),
    "saliency": (
        "Yu Q, Xie L, Wang Y, Zhou Y, Fishman EK, Yuille AL. Recurrent saliency transformation network: incorporating "
        "multi-stage visual cues for small organ segmentation. CVPR 2018."
    ),
    "skeleton": (
        "Kirchhoff Y, Rokuss MR, Roy S, et al. Skeleton recall loss for connectivity conserving and resource efficient "
        "segmentation of thin tubular structures. ECCV 2024."
    ),
    "muon": "Jordan K, Jin Y, Boza V, et al. Muon: an optimizer for hidden layers in neural networks. Blog post, 2024.",
    "adamw": "Loshchilov I, Hutter F. Decoupled weight decay regularization. ICLR 2019.",
    "n4": (
        "Tustison NJ, Avants BB, Cook PA, et al. N4ITK: improved N3 bias correction. IEEE Transactions on Medical "
        "Imaging 29, 1310-1320, 2010."
    ),
    "nsd": (
        "Nikolov S, Blackwell S, Zverovitch A, et al. Clinically applicable segmentation of head and neck anatomy for "
        "radiotherapy: deep learning algorithm development and validation study. Journal of Medical Internet Research "
        "23, e26151, 2021."
    ),
}

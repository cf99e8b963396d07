"""The tasks of the Medical Segmentation Decathlon (Antonelli et al. 2022), with the MD5s that MONAI lists."""

URL = "https://msd-for-monai.s3-us-west-2.amazonaws.com"
TASKS = {
    "Task01_BrainTumour": "240a19d752f0d9e9101544901065d872",
    "Task02_Heart": "06ee59366e1e5124267b774dbd654057",
    "Task03_Liver": "a90ec6c4aa7f6a3d087205e23d4e6397",
    "Task04_Hippocampus": "9d24dba78a72977dbd1d2e110310f31b",
    "Task05_Prostate": "35138f08b1efaef89d7424d2bcc928db",
    "Task06_Lung": "8afd997733c7fc0432f71255ba4e52dc",
    "Task07_Pancreas": "4f7080cfca169fa8066d17ce6eb061e4",
    "Task08_HepaticVessel": "641d79e80ec66453921d997fbf12a29c",
    "Task09_Spleen": "410d4a301da4e5b2f6f86ec3ddba524e",
    "Task10_Colon": "bad7a188931dc2f6acf72b08eb6202d0",
}


def find_task(text: str) -> str | None:
    """Finds a task by its whole name, its organ or its number."""
    for name in TASKS:
        number, _, organ = name.lower().partition("_")
        if text.strip().lower().rstrip("/") in (name.lower(), organ, number, number[4:], number[4:].lstrip("0")):
            return name
    return None

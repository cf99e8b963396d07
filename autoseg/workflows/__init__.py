"""What joins the stages: surveying a dataset, running a fold, planning again and finding a model."""

"""The commands as functions. Each module joins the stages that one command needs."""

"""LoRA adapters, which are pushed alone and served beside the base. Each party of a push has a file here."""

"""From the caller's prompts and prompt files to token ids."""

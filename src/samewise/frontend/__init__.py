"""What every interface shares: from a user's model, prompts and settings to checked requests, and back to outputs."""

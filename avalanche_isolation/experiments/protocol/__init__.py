"""What a study asks for: its file, the names it may use, its cells. No PyTorch here."""

"""What finished tasks have left. Nothing in it is ever written."""

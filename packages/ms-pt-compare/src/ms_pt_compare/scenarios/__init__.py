"""Further inputs that reach what the user's input hides. Nothing here imports a framework."""

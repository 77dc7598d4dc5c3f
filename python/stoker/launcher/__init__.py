"""`stoker run`: an unedited PyTorch script, with stoker's compiler and attention behind it."""

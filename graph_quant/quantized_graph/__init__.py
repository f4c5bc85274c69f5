"""What a graph gets after the passes: its state_dict, running form, pickle and TorchScript."""

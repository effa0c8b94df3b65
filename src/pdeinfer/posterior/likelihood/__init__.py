"""The likelihood of the measurements given predictions, with its unknown noise parameters."""

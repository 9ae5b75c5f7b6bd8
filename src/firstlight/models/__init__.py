"""The towers and the ranker in Keras: the only code that imports TensorFlow."""

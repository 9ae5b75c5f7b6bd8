"""The pipeline's steps. The command line, the components and the simulator all call these."""

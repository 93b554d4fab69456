"""The models of Houthooft's paper: the deep SSVM's preset, the autoencoder and the superpixel SSVM."""

"""The `tf.data` input pipeline: loaders, frozen stages, the cache, crop sampling and augmentation."""

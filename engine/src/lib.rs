//! Sandboxes that pause, resume and fork: the library to embed.

//! Makes the Rust snippets of the README and of `docs/` into doctests.

macro_rules! pages {
    ($($name:ident = $path:literal,)*) => {$(
        #[doc = include_str!($path)]
        mod $name {}
    )*};
}

pages! {
    readme = "../README.md",
    clients = "../docs/clients.md",
    defaults = "../docs/defaults.md",
    layers = "../docs/layers.md",
    migrating = "../docs/migrating.md",
    observing = "../docs/observing.md",
    recipes = "../docs/recipes.md",
}

//! The entry point for build scripts.

use std::path::{Path, PathBuf};
use std::{env, fs, process};

use crate::{Error, Schema, Source};

/// Compiles `.prm` files into one Rust file.
///
/// ```no_run
/// // In build.rs:
/// mlx5_codegen::Build::new().directory("layouts").compile("layouts.rs");
/// ```
///
/// The crate then has `include!(concat!(env!("OUT_DIR"), "/layouts.rs"));`, and depends on
/// `mlx5-prm`, which the generated code calls.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Build {
    builtin: Vec<Source>,
    files: Vec<PathBuf>,
    directories: Vec<PathBuf>,
}

impl Build {
    /// Starts with no input.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets the files use the built-in layouts and enums. Pass `mlx5_prm::SOURCES`.
    pub fn builtin(mut self, sources: &[(&str, &str)]) -> Self {
        self.builtin = sources.iter().map(|(name, text)| Source::new(*name, text)).collect();
        self
    }

    /// Adds one file.
    pub fn file(mut self, path: impl Into<PathBuf>) -> Self {
        self.files.push(path.into());
        self
    }

    /// Adds every `.prm` file that lies directly in a directory.
    pub fn directory(mut self, path: impl Into<PathBuf>) -> Self {
        self.directories.push(path.into());
        self
    }

    /// The files that will be compiled, in order. For the build script of `mlx5-prm`.
    #[doc(hidden)]
    pub fn paths(&self) -> Result<Vec<PathBuf>, Error> {
        let mut paths = self.files.clone();
        for directory in &self.directories {
            let mut found = fs::read_dir(directory)
                .and_then(|entries| {
                    entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>, _>>()
                })
                .map_err(|error| Error::in_file(&directory.display().to_string(), error))?;
            found.retain(|path| path.extension().is_some_and(|extension| extension == "prm"));
            found.sort();
            paths.append(&mut found);
        }
        Ok(paths)
    }

    /// Checks the files and returns their Rust source.
    ///
    /// # Errors
    ///
    /// If a file or folder cannot be read, and as for [`Schema::parse`].
    pub fn generate(&self) -> Result<String, Error> {
        let sources = self.paths()?.iter().map(Source::open).collect::<Result<Vec<_>, _>>()?;
        Ok(Schema::parse(&self.builtin)?.parse_dependent(&sources)?.to_rust())
    }

    /// Writes the Rust source to `name` in `OUT_DIR`, and has Cargo watch the input.
    ///
    /// On a mistake it prints the report and ends the process, which fails the build.
    pub fn compile(&self, name: impl AsRef<Path>) {
        for path in self.files.iter().chain(&self.directories) {
            println!("cargo::rerun-if-changed={}", path.display());
        }
        if let Err(error) = self.write(name.as_ref()) {
            eprintln!("{error}");
            process::exit(1);
        }
    }

    fn write(&self, name: &Path) -> Result<(), Error> {
        let directory = env::var_os("OUT_DIR")
            .ok_or_else(|| Error::in_file("OUT_DIR", "not set, so this is not a build script"))?;
        let path = Path::new(&directory).join(name);
        fs::write(&path, self.generate()?)
            .map_err(|error| Error::in_file(&path.display().to_string(), error))
    }
}

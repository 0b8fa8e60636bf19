//! The folder that holds the library and the stand-ins while programs run.
//!
//! It is kept between runs, because `mlx5 run` becomes the program and cannot clean up after it,
//! and because the program's children may outlive it. Runs at the same time share it.

use std::fs::{self, DirBuilder};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{self, Path, PathBuf};
use std::{env, io, process};

use anyhow::{Context, ensure};
use rustix::fs::{StatVfsMountFlags, statvfs};

/// What is at a path.
#[derive(Debug, Hash)]
pub(super) enum Entry {
    Text(String),
    Script(String),
    Link(&'static str),
}

#[derive(Debug)]
pub(super) struct Folder(PathBuf);

impl Folder {
    pub(super) fn new() -> anyhow::Result<Self> {
        let user = rustix::process::geteuid().as_raw();
        let path = path::absolute(env::temp_dir().join(format!("mlx5-run-{user}")))?;
        Self::check(&path, user).with_context(|| {
            format!("cannot keep the library in {}; set TMPDIR to another folder", path.display())
        })?;
        Ok(Self(path))
    }

    fn check(path: &Path, user: u32) -> anyhow::Result<()> {
        ensure!(
            !path.as_os_str().as_encoded_bytes().iter().any(|byte| b" :".contains(byte)),
            "LD_PRELOAD cannot name a path with a space or a colon"
        );
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let found = fs::symlink_metadata(path)?;
        ensure!(
            found.is_dir() && found.uid() == user && found.mode() & 0o022 == 0,
            "another user could change what is in it"
        );
        let is_executable = !statvfs(path)?.f_flag.contains(StatVfsMountFlags::NOEXEC);
        ensure!(is_executable, "its file system is mounted with noexec");
        Ok(())
    }

    /// A path that no other running process uses.
    pub(super) fn own(&self, name: &str) -> PathBuf {
        self.0.join(format!("{name}.{}", process::id()))
    }

    /// Writes the library, unless it is there. A program that is built again replaces its own copy.
    pub(super) fn library(&self, bytes: &[u8]) -> anyhow::Result<PathBuf> {
        let path = self.0.join(format!("libmlx5-verbs-{}.so", digest(env::current_exe().ok())));
        if !fs::read(&path).is_ok_and(|found| found == bytes) {
            self.replace(&path, |draft| fs::write(draft, bytes))?;
        }
        Ok(path)
    }

    /// Writes a tree of files, and gives its root.
    pub(super) fn stand_ins(&self, entries: &[(String, Entry)]) -> anyhow::Result<PathBuf> {
        let root = self.0.join(format!("root-{}", digest(entries)));
        for (name, entry) in entries {
            // Old temporary files are removed one by one, so any may be missing.
            if !root.join(name).exists() {
                self.replace(&root.join(name), |draft| match entry {
                    Entry::Text(text) => fs::write(draft, format!("{text}\n")),
                    Entry::Link(target) => symlink(target, draft),
                    Entry::Script(text) => fs::write(draft, text).and_then(|()| {
                        fs::set_permissions(draft, PermissionsExt::from_mode(0o755))
                    }),
                })?;
            }
        }
        Ok(root)
    }

    /// Another run sees the whole of the old file, or the whole of the new.
    fn replace(
        &self,
        path: &Path,
        write: impl FnOnce(&Path) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        let draft = self.own("draft");
        _ = fs::remove_file(&draft);
        fs::create_dir_all(path.parent().unwrap_or(&self.0))
            .and_then(|()| write(&draft))
            .and_then(|()| fs::rename(&draft, path))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

fn digest(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

//! A destination that appears whole or not at all, readable by its owner alone.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

pub enum Output {
    /// Standard output, a pipe or a device, none of which can be replaced.
    Direct(Box<dyn Write>),
    /// Removed when dropped, unless it is kept.
    Staged {
        file: NamedTempFile,
        path: PathBuf,
        failed: PathBuf,
    },
}

impl Output {
    /// Called before anything is sent, so that a bad path does not cost a payment's answer.
    pub fn open(path: Option<&Path>) -> Result<Self, String> {
        match path.filter(|path| *path != Path::new("-") && *path != Path::new("/dev/stdout")) {
            Some(path) => Self::at(path).map_err(|error| format!("cannot write {path:?}: {error}")),
            None => Ok(Self::Direct(Box::new(io::stdout()))),
        }
    }

    fn at(given: &Path) -> io::Result<Self> {
        if fs::metadata(given).is_ok_and(|found| !found.is_file()) {
            return Ok(Self::Direct(Box::new(
                File::options().append(true).open(given)?,
            )));
        }
        if given.to_string_lossy().ends_with(std::path::is_separator) {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        // A symbolic link stays, and the file that it points to is replaced.
        let path = fs::canonicalize(given).or_else(|_| std::path::absolute(given))?;
        let file = tempfile::Builder::new()
            .prefix(".fetch")
            .tempfile_in(path.parent().unwrap_or(&path))?;
        let mut failed = given.as_os_str().to_owned();
        failed.push(".failed");
        Ok(Self::Staged {
            file,
            path,
            failed: failed.into(),
        })
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Direct(stream) => stream.write_all(bytes).and_then(|()| stream.flush()),
            Self::Staged { file, .. } => file.write_all(bytes),
        }
    }

    pub fn keep(self) -> io::Result<()> {
        match self {
            Self::Direct(_) => Ok(()),
            Self::Staged { file, path, .. } => {
                file.as_file().sync_all()?;
                file.persist(path).map(drop).map_err(Into::into)
            }
        }
    }

    pub fn keep_as_failed(mut self) -> io::Result<()> {
        if let Self::Staged { path, failed, .. } = &mut self {
            std::mem::swap(path, failed);
        }
        self.keep()
    }
}

//! A destination that appears whole or not at all, readable by its owner alone.

use std::fs::{self, Metadata};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;
use tokio::io::{AsyncWrite, AsyncWriteExt};

/// Linux follows no more symbolic links than this.
const MAX_LINKS: usize = 40;

pub enum Output {
    /// A descriptor, a pipe or a device, none of which can be replaced. A write may wait for its reader.
    Direct(Box<dyn AsyncWrite + Unpin>),
    /// Removed when dropped, unless it is kept.
    Staged {
        file: NamedTempFile,
        path: PathBuf,
        failed: PathBuf,
    },
}

impl Output {
    /// The destinations of the body and of the head.
    ///
    /// Called before anything is sent, so that a bad path does not cost a payment's answer.
    pub async fn open_both(
        body: Option<&Path>,
        head: Option<&Path>,
    ) -> Result<(Self, Option<Self>), String> {
        let body_output = Self::open(body.unwrap_or(Path::new("-"))).await?;
        if let Self::Staged { failed, .. } = &body_output {
            check_name(failed).map_err(|error| format!("cannot write {failed:?}: {error}"))?;
        }
        let Some(head) = head else {
            return Ok((body_output, None));
        };
        match (&body_output, Self::open(head).await?) {
            (Self::Staged { path, failed, .. }, Self::Staged { path: other, .. })
                if [path, failed].contains(&&other) =>
            {
                Err(format!("-o and -D would both write {head:?}"))
            }
            (_, head_output) => Ok((body_output, Some(head_output))),
        }
    }

    pub fn is_staged(&self) -> bool {
        matches!(self, Self::Staged { .. })
    }

    pub async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Direct(stream) => {
                stream.write_all(bytes).await?;
                stream.flush().await
            }
            Self::Staged { file, .. } => file.write_all(bytes),
        }
    }

    pub fn keep(self) -> io::Result<()> {
        let Self::Staged { file, path, .. } = self else {
            return Ok(());
        };
        file.as_file().sync_all()?;
        let Err(refused) = file.persist(path) else {
            return Ok(());
        };
        // The answer may be a payment's, so it stays where it is.
        let (_, kept) = refused.file.keep()?;
        Err(io::Error::other(format!(
            "{}; it is in {kept:?}",
            refused.error
        )))
    }

    pub fn keep_as_failed(mut self) -> io::Result<()> {
        if let Self::Staged { path, failed, .. } = &mut self {
            std::mem::swap(path, failed);
        }
        self.keep()
    }

    async fn open(path: &Path) -> Result<Self, String> {
        Self::at(path)
            .await
            .map_err(|error| format!("cannot write {path:?}: {error}"))
    }

    async fn at(given: &Path) -> io::Result<Self> {
        let found = fs::metadata(given).ok();
        let is_stream = |name: &str| {
            let is_its_file = |(found, stream)| is_same_file(found, &stream);
            given == Path::new(name)
                || found
                    .as_ref()
                    .zip(fs::metadata(name).ok())
                    .is_some_and(is_its_file)
        };
        // Replacing the file that a stream writes to would lose what is in it, and all that follows.
        if given == Path::new("-") || is_stream("/dev/stdout") {
            return Ok(Self::Direct(Box::new(tokio::io::stdout())));
        }
        if is_stream("/dev/stderr") {
            return Ok(Self::Direct(Box::new(tokio::io::stderr())));
        }
        let path = match found {
            Some(found) if !found.is_file() => None,
            _ => resolve(given)?,
        };
        let Some(path) = path else {
            let stream = tokio::fs::File::options().append(true).open(given).await?;
            return Ok(Self::Direct(Box::new(stream)));
        };
        check_name(&path)?;
        let file = tempfile::Builder::new()
            .prefix(".fetch")
            .tempfile_in(path.parent().unwrap_or(&path))?;
        let mut failed = in_real_folder(given)?.into_os_string();
        failed.push(".failed");
        Ok(Self::Staged {
            file,
            path,
            failed: failed.into(),
        })
    }
}

/// The file that `given` leads to, since a symbolic link stays and its target is replaced. `None`
/// if that is one of our descriptors, such as `/dev/fd/3`.
fn resolve(given: &Path) -> io::Result<Option<PathBuf>> {
    let descriptors = fs::canonicalize("/dev/fd").ok();
    let mut path = in_real_folder(given)?;
    for _ in 0..MAX_LINKS {
        if path.parent() == descriptors.as_deref() {
            return Ok(None);
        }
        match fs::read_link(&path) {
            Ok(target) => path = in_real_folder(&path.with_file_name(target))?,
            Err(_) => return Ok(Some(path)),
        }
    }
    Err(io::Error::other("it is a loop of symbolic links"))
}

/// One spelling of a file's path, whether or not the file exists.
fn in_real_folder(path: &Path) -> io::Result<PathBuf> {
    // `Path` overlooks a final slash or dot.
    let text = path.as_os_str().as_encoded_bytes();
    let name = path
        .file_name()
        .filter(|name| text.ends_with(name.as_encoded_bytes()));
    let name = name.ok_or(io::ErrorKind::IsADirectory)?;
    Ok(fs::canonicalize(path.with_file_name("."))?.join(name))
}

/// Fails unless a file can be moved to `path`.
fn check_name(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_file() || found.is_symlink() => Ok(()),
        Ok(_) => Err(io::Error::other("it is not a regular file")),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}

#[cfg(unix)]
fn is_same_file(a: &Metadata, b: &Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;

    (a.dev(), a.ino()) == (b.dev(), b.ino())
}

#[cfg(not(unix))]
fn is_same_file(_: &Metadata, _: &Metadata) -> bool {
    false
}

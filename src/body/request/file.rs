//! A request body that is read from a file, and fails if the file changes.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::{Bound, Range};
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http_body::{Body, Frame};

use crate::body::Polled;
use crate::rt::{JoinHandle, spawn_blocking};

const FRAME: u64 = 128 << 10;
/// File times move in steps of up to this long, and two writes within one step look like one.
const TIME_STEP: Duration = Duration::from_millis(20);

/// Some bytes of one version of a file.
pub(super) struct Source {
    path: PathBuf,
    version: Version,
    range: Range<u64>,
}

#[derive(PartialEq)]
struct Version {
    length: u64,
    modified: Option<SystemTime>,
    /// The device, the inode and its change time, which a program cannot set back.
    #[cfg(unix)]
    inode: (u64, u64),
    #[cfg(unix)]
    changed: (i64, i64),
}

pub(super) struct FileBody {
    source: Arc<Source>,
    file: Arc<File>,
    left: u64,
    reading: Option<JoinHandle<io::Result<Bytes>>>,
}

impl Source {
    pub(super) async fn find(
        path: &Path,
        bounds: (Bound<u64>, Bound<u64>),
    ) -> io::Result<Arc<Self>> {
        // Later attempts must find it even if the working directory has changed.
        let path = std::path::absolute(path)?;
        let find = move || {
            let metadata = fs::metadata(&path)?;
            // The files of /proc claim to be empty.
            if !metadata.is_file()
                || (metadata.len() == 0 && File::open(&path)?.read(&mut [0])? > 0)
            {
                return Err(invalid("it is not a regular file"));
            }
            let version = Version::of(&metadata);
            let range = within(bounds, version.length)
                .ok_or_else(|| invalid("the range does not lie within the file"))?;
            // Any write from here on then gets a later time.
            let age = version.modified.and_then(|time| time.elapsed().ok());
            std::thread::sleep(TIME_STEP.saturating_sub(age.unwrap_or_default()));
            Ok(Arc::new(Self {
                path,
                version,
                range,
            }))
        };
        spawn_blocking(find).await?
    }

    /// The body and its length.
    pub(super) async fn open(self: Arc<Self>) -> io::Result<(FileBody, u64)> {
        let open = move || {
            // Before it is opened, which would wait for ever if it has become a pipe.
            self.check(&fs::metadata(&self.path)?)?;
            let mut file = File::open(&self.path)?;
            file.seek(SeekFrom::Start(self.range.start))?;
            let left = self.range.end - self.range.start;
            let body = FileBody {
                source: self,
                file: Arc::new(file),
                left,
                reading: None,
            };
            Ok((body, left))
        };
        spawn_blocking(open).await?
    }

    /// The check comes after the read, so that no changed byte is ever handed on.
    fn read(&self, file: &File, count: u64) -> io::Result<Bytes> {
        let mut bytes = Vec::with_capacity(count as usize);
        file.take(count).read_to_end(&mut bytes)?;
        self.check(&file.metadata()?)?;
        if bytes.is_empty() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(bytes.into())
    }

    fn check(&self, metadata: &Metadata) -> io::Result<()> {
        let is_same = (Version::of(metadata) == self.version).then_some(());
        is_same.ok_or_else(|| io::Error::other("the file has changed"))
    }
}

impl Version {
    fn of(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        use std::os::unix::fs::MetadataExt;

        Self {
            length: metadata.len(),
            modified: metadata.modified().ok(),
            #[cfg(unix)]
            inode: (metadata.dev(), metadata.ino()),
            #[cfg(unix)]
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

impl Body for FileBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<Bytes, io::Error> {
        let this = self.get_mut();
        if this.left == 0 {
            return Poll::Ready(None);
        }
        let task = this.reading.get_or_insert_with(|| {
            let (source, file, count) =
                (this.source.clone(), this.file.clone(), FRAME.min(this.left));
            spawn_blocking(move || source.read(&file, count))
        });
        let read = ready!(Pin::new(task).poll(cx));
        this.reading = None;
        let bytes = read??;
        this.left -= bytes.len() as u64;
        Poll::Ready(Some(Ok(Frame::data(bytes))))
    }
}

fn within((start, end): (Bound<u64>, Bound<u64>), length: u64) -> Option<Range<u64>> {
    let start = match start {
        Bound::Included(first) => first,
        Bound::Excluded(before) => before.checked_add(1)?,
        Bound::Unbounded => 0,
    };
    let end = match end {
        Bound::Included(last) => last.checked_add(1)?,
        Bound::Excluded(end) => end,
        Bound::Unbounded => length,
    };
    (start <= end && end <= length).then_some(start..end)
}

fn invalid(reason: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, reason)
}

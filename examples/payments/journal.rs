//! The payments that have begun and not ended, in a file that survives a crash.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use http::Request;

pub struct Journal {
    file: File,
    open: Mutex<BTreeSet<u32>>,
    next_send: AtomicU64,
}

impl Journal {
    /// Reads what earlier runs have written, and begins a new run.
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut file = (File::options().read(true).append(true).create(true)).open(path)?;
        let (mut text, mut open, mut runs) = (String::new(), BTreeSet::new(), 0);
        file.read_to_string(&mut text)?;
        // A crash may have cut a line short, and then it lacks its full stop.
        for line in text.lines().filter_map(|line| line.strip_suffix('.')) {
            match line
                .split_once(' ')
                .map(|(word, order)| (word, order.parse::<u32>()))
            {
                Some(("begin", Ok(order))) => _ = open.insert(order),
                Some(("end", Ok(order))) => _ = open.remove(&order),
                _ => runs += 1,
            }
        }
        let journal = Self {
            file,
            open: Mutex::new(open),
            next_send: AtomicU64::new(runs << 32),
        };
        journal.write("run")?;
        Ok(journal)
    }

    pub fn unfinished(&self) -> Vec<u32> {
        self.open.lock().unwrap().iter().copied().collect()
    }

    /// Records an `order` before it is sent. Returns whether it had begun before.
    pub fn begin(&self, order: u32) -> io::Result<bool> {
        self.write(&format!("begin {order}"))?;
        Ok(!self.open.lock().unwrap().insert(order))
    }

    pub fn end(&self, order: u32) -> io::Result<()> {
        self.write(&format!("end {order}"))?;
        self.open.lock().unwrap().remove(&order);
        Ok(())
    }

    /// Gives a send a higher number than any before it, in this run or an earlier one.
    pub fn number<B>(&self, mut request: Request<B>) -> Request<B> {
        let number = self.next_send.fetch_add(1, Relaxed);
        request.headers_mut().insert("send-number", number.into());
        request
    }

    fn write(&self, line: &str) -> io::Result<()> {
        (&self.file).write_all(format!("\n{line}.").as_bytes())?;
        self.file.sync_data()
    }
}

//! A download's progress bar, drawn only if standard error is a terminal.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

pub struct Bar {
    bar: ProgressBar,
    /// The client reports on each file as though it were the whole download, and on some in bulk as well.
    bytes_by_file: Mutex<HashMap<String, u64>>,
}

impl Bar {
    pub fn new(model: &str) -> Self {
        let style =
            ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")
                .expect("the template is valid");
        let bar = ProgressBar::no_length().with_style(style).with_message(model.to_owned());
        Self { bar: bar.with_finish(ProgressFinish::AndClear), bytes_by_file: Mutex::default() }
    }

    fn advance_to(&self, bytes: u64) {
        self.bar.set_position(bytes.max(self.bar.position()));
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            &DownloadEvent::Start { total_bytes, .. } if total_bytes > 0 && self.bar.length().is_none() => {
                tracing::info!("downloading {} of {}", HumanBytes(total_bytes), self.bar.message());
                self.bar.set_length(total_bytes);
            }
            DownloadEvent::Progress { files } if self.bar.length().is_some() => {
                let mut bytes = self.bytes_by_file.lock().unwrap_or_else(PoisonError::into_inner);
                bytes.extend(files.iter().map(|file| (file.filename.clone(), file.bytes_completed)));
                self.advance_to(bytes.values().sum());
            }
            &DownloadEvent::AggregateProgress { bytes_completed, .. } => self.advance_to(bytes_completed),
            _ => {}
        }
    }
}

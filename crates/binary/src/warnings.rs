//! What a look-up had to do without, kept for whoever prints.

use std::sync::{Arc, Mutex};

/// One missing folder can mean thousands of missing files.
const MAX_WARNINGS: usize = 5;

#[derive(Clone, Default)]
pub(crate) struct Warnings(Arc<Mutex<Vec<String>>>);

impl Warnings {
    pub fn add(&self, warning: String) {
        if let Ok(mut warnings) = self.0.lock()
            && warnings.len() < MAX_WARNINGS
            && !warnings.contains(&warning)
        {
            warnings.push(warning);
        }
    }

    pub fn all(&self) -> Vec<String> {
        self.0
            .lock()
            .map(|warnings| warnings.clone())
            .unwrap_or_default()
    }
}

//! One line of a batch.

use std::sync::Arc;

use crate::spec::{Id, Spec, SpecError, text::Line};

pub struct Job {
    pub line: u64,
    /// A new one, if the line gives none.
    pub id: Id,
    /// Of an invalid line only `parent` and `essential`, since other lines may be waiting for it.
    pub spec: Arc<Spec>,
    /// Why the line is invalid.
    pub mistake: Option<SpecError>,
    /// The length of its text.
    pub bytes: usize,
}

impl Job {
    /// `parse` makes a spec of the line's text. Unless `is_json`, an invalid line tells nothing.
    pub fn new(
        line: Line,
        is_json: bool,
        parse: impl FnOnce(&str) -> Result<Spec, SpecError>,
    ) -> Self {
        let text = line.text.as_deref();
        let (id, spec, mistake) = match text.map_err(SpecError::clone).and_then(parse) {
            Ok(spec) => (spec.id.clone(), spec, None),
            Err(mistake) => {
                let mut outline = Spec::outline(text.ok().filter(|_| is_json).unwrap_or_default());
                (outline.id.take(), outline, Some(mistake))
            }
        };
        Self {
            line: line.number,
            id: id.unwrap_or_else(Id::generate),
            spec: spec.into(),
            mistake,
            bytes: text.map_or(0, str::len),
        }
    }
}

//! What figures are keyed by.

use crate::ids::id_at;
use crate::{Error, Recording, Site, TOUCHED_HEAP, UNSEEN_TOUCH_HEAP};
use ptally_ledger::SiteId;
use std::sync::Arc;

/// Every site of a recording, in order of id.
pub struct Sites(Vec<Site>);

impl Sites {
    /// The site `id`.
    pub fn get(&self, id: SiteId) -> Option<&Site> {
        self.0.get(self.index_of(id)?)
    }

    /// All of them.
    pub fn all(&self) -> &[Site] {
        &self.0
    }

    /// The place of site `id` in [`Self::all`]. It is the id itself in a file that ptally wrote.
    pub(crate) fn index_of(&self, id: SiteId) -> Option<usize> {
        match self.0.get(id.index()) {
            Some(site) if site.id == id => Some(id.index()),
            _ => self.0.binary_search_by_key(&id, |site| site.id).ok(),
        }
    }
}

impl Site {
    /// Whether its figures are pages, estimated from page faults, and not blocks.
    pub fn is_of_pages(&self) -> bool {
        matches!(
            self.heap_name.as_deref(),
            Some(TOUCHED_HEAP | UNSEEN_TOUCH_HEAP)
        )
    }
}

/// `text`, shared with `last` if that is equal, as it is for most neighbours.
fn shared(text: Option<&str>, last: &mut Arc<str>) -> Option<Arc<str>> {
    if **last != *text? {
        *last = text?.into();
    }
    Some(Arc::clone(last))
}

impl Recording {
    /// Every site. They are read once.
    pub fn sites(&self) -> Result<&Sites, Error> {
        if let Some(sites) = self.sites.get() {
            return Ok(sites);
        }
        let (mut heap, mut owner) = (Arc::default(), Arc::default());
        let sql = "SELECT id, upid, utid, heap_name, owner, callsite_id FROM site ORDER BY id";
        let sites = self.all(sql, [], |row| {
            Ok(Site {
                id: id_at(row, 0)?,
                upid: id_at(row, 1)?,
                utid: id_at(row, 2)?,
                heap_name: shared(row.get_ref(3)?.as_str_or_null()?, &mut heap),
                owner: shared(row.get_ref(4)?.as_str_or_null()?, &mut owner),
                callsite: id_at(row, 5)?,
            })
        })?;
        Ok(self.sites.get_or_init(|| Sites(sites)))
    }
}

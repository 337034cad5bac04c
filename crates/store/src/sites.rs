//! What figures are keyed by.

use crate::packed::{Layout, ROWS, SITES, id_of};
use crate::writer::{id, or_null, text};
use crate::{Error, Recording, Site, TOUCHED_HEAP, UNSEEN_TOUCH_HEAP};
use ptally_ledger::SiteId;
use rusqlite::{Connection, Row};
use rustc_hash::FxHashMap;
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
    #[inline]
    pub fn index_of(&self, id: SiteId) -> Option<usize> {
        match self.0.last()?.id.index() + 1 == self.0.len() {
            true => Some(id.index()).filter(|&index| index < self.0.len()),
            false => self.0.binary_search_by_key(&id, |site| site.id).ok(),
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

pub(crate) fn write(db: &Connection, sites: &[Site]) -> Result<(), Error> {
    fn names(site: &Site) -> [Option<&str>; 2] {
        [site.heap_name.as_deref(), site.owner.as_deref()]
    }
    let mut sites: Vec<_> = sites.iter().collect();
    sites.sort_by_key(|&site| names(site));
    let alike = sites.chunk_by(|one, next| names(one) == names(next));
    for chunk in alike.flat_map(|alike| alike.chunks(ROWS)) {
        let least = chunk.iter().map(|site| site.callsite.0).min().unwrap_or(0);
        let [heap, owner] = names(chunk[0]).map(|name| or_null(name, text));
        SITES.insert(db, &[heap, owner, id(least)], chunk, |site| {
            [site.id.0, site.upid.0, site.utid.0, site.callsite.0 - least].map(i64::from)
        })?;
    }
    Ok(())
}

/// Gives the stored sites the stacks that they have in `revised`.
pub(crate) fn revise((db, layout): (&Connection, Layout), revised: &[Site]) -> Result<(), Error> {
    if layout == Layout::Plain {
        let mut update = db.prepare("UPDATE site SET callsite_id = ?2 WHERE id = ?1")?;
        let update = |site: &Site| update.execute([site.id.0, site.callsite.0]).map(drop);
        return Ok(revised.iter().try_for_each(update)?);
    }
    let mut due: FxHashMap<_, _> = revised.iter().map(|site| (site.id, site)).collect();
    let (mut outdated, mut rewritten, mut numbers) = (Vec::new(), Vec::new(), Vec::new());
    // They are mostly among the last that were written.
    let mut newest = db.prepare_cached("SELECT *, rowid FROM packed_site ORDER BY rowid DESC")?;
    let mut newest = newest.query([])?;
    while !due.is_empty()
        && let Some(row) = newest.next()?
    {
        let (mut sites, mut has_changed) = (Vec::new(), false);
        SITES.unpack(row, &mut numbers)?;
        read(row, &numbers, &mut sites)?;
        for site in &mut sites {
            if let Some(new) = due.remove(&site.id) {
                has_changed |= std::mem::replace(&mut site.callsite, new.callsite) != new.callsite;
            }
        }
        if has_changed {
            outdated.push(row.get::<_, i64>("rowid")?);
            rewritten.extend(sites);
        }
    }
    drop(newest);
    for row in outdated {
        (db.prepare_cached("DELETE FROM packed_site WHERE rowid = ?")?).execute([row])?;
    }
    rewritten.sort_by_key(|site| site.id);
    write(db, &rewritten)
}

/// Adds the sites of `rows` to `sites`.
fn read(keys: &Row, rows: &[[i64; 4]], sites: &mut Vec<Site>) -> Result<(), Error> {
    // Most neighbours have equal names, and share them.
    let name = |at: usize, last: Option<&Arc<str>>| -> rusqlite::Result<_> {
        let name = keys.get_ref(at)?.as_str_or_null()?;
        let same = last.filter(|&last| Some(&**last) == name);
        Ok(same.cloned().or_else(|| name.map(Arc::from)))
    };
    let heap_name = name(0, sites.last().and_then(|last| last.heap_name.as_ref()))?;
    let owner = name(1, sites.last().and_then(|last| last.owner.as_ref()))?;
    let least: i64 = keys.get(2)?;
    for &[id, upid, utid, callsite] in rows {
        sites.push(Site {
            id: id_of(id)?,
            upid: id_of(upid)?,
            utid: id_of(utid)?,
            heap_name: heap_name.clone(),
            owner: owner.clone(),
            callsite: id_of(least.saturating_add(callsite))?,
        });
    }
    Ok(())
}

impl Recording {
    /// Every site. They are read once.
    pub fn sites(&self) -> Result<&Sites, Error> {
        if let Some(sites) = self.sites.get() {
            return Ok(sites);
        }
        let mut sites = Vec::new();
        SITES.each(self.tables(), "", [], |keys, rows| {
            read(keys, rows, &mut sites)
        })?;
        sites.sort_by_key(|site| site.id);
        sites.dedup_by_key(|site| site.id);
        Ok(self.sites.get_or_init(|| Sites(sites)))
    }
}

//! Finds the native frame that runs each Python frame.

use super::layout::Frames;
use super::{Call, Python, Step};
use crate::{NativeFrame, NativeStack};

/// What became of a thread's calls.
#[derive(Clone, Copy, Debug)]
pub struct Placed {
    /// They reach the thread's first one.
    pub is_whole: bool,
    /// A native frame was found for some. The others are only in their order.
    pub fits: bool,
}

/// Is shown a thread's entries to the evaluator from the newest.
struct Placer<F> {
    stack: NativeStack<F>,
    evaluator: (u64, u64),
    /// The size of the evaluator's frames, if those outside its range must be found by that.
    evaluator_size: Option<u64>,
    /// The evaluators at the leaf end that have yet to take up their frames, or are done with them.
    idle: usize,
    /// The last frame that was found.
    last: Option<usize>,
}

impl Python {
    /// Shows `each` up to `most` calls of `steps`, with the index of the native frame that runs it.
    /// That is the count of frames if it lies beyond a truncated `stack`.
    pub fn place(
        &self,
        steps: impl Iterator<Item = Step> + Clone,
        most: usize,
        stack: NativeStack<impl Fn(usize) -> NativeFrame>,
        mut each: impl FnMut(Call, usize),
    ) -> Placed {
        let mut steps = steps.take(2 * most + 1);
        let mut placer = Placer {
            stack,
            evaluator: self.evaluator,
            evaluator_size: None,
            idle: 0,
            last: None,
        };
        if matches!(self.layout.frames, Frames::Objects { c_frame: None, .. }) {
            placer.expect(
                steps
                    .clone()
                    .filter(|step| *step == Step::Entry(None))
                    .count(),
            );
        }
        let (mut left, mut native, mut fits) = (most, None, false);
        let is_whole = loop {
            let rest = steps.clone();
            match steps.next() {
                None => break left > 0,
                Some(Step::Lost) => break false,
                Some(Step::Entry(_)) => native = None,
                Some(Step::Call(_)) if left == 0 => break false,
                Some(Step::Call(call)) => {
                    let index = *native.get_or_insert_with(|| {
                        let entry = rest.clone().find_map(|step| match step {
                            Step::Entry(within) => Some(within),
                            _ => None,
                        });
                        let found = placer.find(entry.flatten());
                        fits |= found.is_some();
                        found.unwrap_or_else(|| placer.fallback())
                    });
                    each(call, index);
                    left -= 1;
                }
            }
        };
        Placed { is_whole, fits }
    }
}

impl<F: Fn(usize) -> NativeFrame> Placer<F> {
    /// Prepares for so many `entries` that can be placed only by counting evaluators.
    fn expect(&mut self, entries: usize) {
        // The compiler may have moved the evaluator's rare paths out of its symbol's range.
        if self.evaluators(0).count() < entries {
            let known = self.evaluators(0).last();
            self.evaluator_size = known.and_then(|index| self.size(index));
        }
        if !self.stack.is_truncated {
            self.idle = self.evaluators(0).count().saturating_sub(entries).min(1);
        }
    }

    fn sp(&self, index: usize) -> u64 {
        (self.stack.frame)(index).sp
    }

    fn size(&self, index: usize) -> Option<u64> {
        (index + 1 < self.stack.count).then(|| self.sp(index + 1).wrapping_sub(self.sp(index)))
    }

    fn evaluators(&self, from: usize) -> impl Iterator<Item = usize> {
        /// No interpreter has more code than this.
        const NEAR: u64 = 8 << 20;
        let (start, end) = self.evaluator;
        (from..self.stack.count).filter(move |&index| {
            let pc = (self.stack.frame)(index).pc;
            let has_size = |size| pc.abs_diff(start) < NEAR && self.size(index) == Some(size);
            (start < pc && pc <= end) || self.evaluator_size.is_some_and(has_size)
        })
    }

    /// The frame that holds the address `within`, or with no such address, the next evaluator.
    fn find(&mut self, within: Option<u64>) -> Option<usize> {
        /// A larger step between two frames leads to another stack.
        const LARGEST_FRAME: u64 = 1 << 20;
        let (from, count) = (self.last.map_or(0, |last| last + 1), self.stack.count);
        let found = match within {
            Some(address) => (from..count).find(|&index| {
                let offset = address.wrapping_sub(self.sp(index));
                (self.size(index)).is_some_and(|size| offset < size && size < LARGEST_FRAME)
            }),
            None => {
                let idle = core::mem::take(&mut self.idle);
                self.evaluators(from).nth(idle)
            }
        };
        let outermost = count.checked_sub(1).map(|index| self.sp(index));
        let is_beyond = within
            .zip(outermost)
            .is_none_or(|(address, sp)| address >= sp);
        let found = found.or((self.stack.is_truncated && is_beyond).then_some(count));
        self.last = found.or(self.last);
        found
    }

    /// Where calls go that no frame was found for: next to those that were placed last.
    fn fallback(&self) -> usize {
        (self.last.or_else(|| self.evaluators(0).next())).unwrap_or(0)
    }
}

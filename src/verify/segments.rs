//! Cuts each schedule after every call that is to be checked.
//!
//! The arena keeps its contents between steps. So running a step's segments in turn, each as a schedule of its
//! own, runs the step, and leaves each checked call's operands and results there to be read.

use ingot_ir::Plan;
use ingot_ir::launch::DeviceCode;
use ingot_ir::plan::Schedule;
use itertools::Itertools;

use super::{Subject, routes};

pub struct Segment {
    /// In [`Segmented::plan`].
    pub schedule: usize,
    /// The place of its last call in the whole schedule, if that is to be checked.
    pub checked_call: Option<usize>,
}

pub struct Segmented {
    /// The subject's schedules, and then their segments.
    pub plan: Plan,
    pub code: Option<DeviceCode>,
    /// The segments of each of the subject's schedules. One with no kernel of its own has none.
    pub buckets: Vec<Vec<Segment>>,
    /// The same schedules, cut after each call that chooses experts.
    pub routing: Vec<Vec<Segment>>,
    /// Those that can read a shared prefix once, cut after attention, and made to do so however little it saves.
    pub sharing: Vec<Vec<Segment>>,
}

impl Segmented {
    /// A kernel that several schedules share is checked in `first`, or else in the earliest.
    pub fn new(subject: &Subject, first: usize, every_call: bool) -> Self {
        let count = subject.plan.schedules.len();
        let [buckets, routing, sharing] = [(); 3].map(|()| (0..count).map(|_| Vec::new()).collect());
        let mut segmented =
            Self { plan: subject.plan.clone(), code: subject.code.clone(), buckets, routing, sharing };
        // A step whose sequences share a prefix would move to another schedule.
        for code in segmented.code.iter_mut().flat_map(|code| &mut code.schedules) {
            code.attention.least_shared_tokens = None;
        }

        let mut seen = Vec::new();
        for index in [first].into_iter().chain((0..count).filter(|&index| index != first)) {
            let calls = &subject.plan.schedules[index].calls;
            let is_checked = |&call: &usize| {
                let kernel = calls[call].kernel;
                let built =
                    (kernel, subject.code.as_ref().map(|code| &code.schedules[index].kernels[&kernel]));
                let is_new = !seen.contains(&built);
                seen.extend(is_new.then_some(built));
                is_new || every_call
            };
            let checked: Vec<usize> = (0..calls.len()).filter(is_checked).collect();
            segmented.buckets[index] = segmented.cut(index, &checked);
            let routers = calls.iter().positions(|call| routes::made_by(&subject.plan, call).is_some());
            segmented.routing[index] = segmented.cut(index, &routers.collect_vec());
            segmented.sharing[index] = segmented.cut_for_sharing(subject, index, every_call);
        }
        segmented
    }

    fn cut_for_sharing(&mut self, subject: &Subject, index: usize, every_call: bool) -> Vec<Segment> {
        if subject
            .code
            .as_ref()
            .is_none_or(|code| code.schedules[index].attention.least_shared_tokens.is_none())
        {
            return Vec::new();
        }
        let calls = subject.plan.schedules[index].calls.iter().enumerate();
        let distinct = calls.unique_by(|&(place, call)| (call.kernel, every_call.then_some(place)));
        let checked = distinct
            .filter(|(_, call)| subject.plan.kernels[call.kernel].attention().is_some())
            .map(|(place, _)| place);
        let segments = self.cut(index, &checked.collect_vec());
        if let Some(code) = &mut self.code {
            segments
                .iter()
                .for_each(|it| code.schedules[it.schedule].attention.least_shared_tokens = Some(0));
        }
        segments
    }

    fn cut(&mut self, index: usize, checked: &[usize]) -> Vec<Segment> {
        let whole = self.plan.schedules[index].clone();
        let rest = checked.last().filter(|&last| last + 1 < whole.calls.len()).map(|_| None);
        let (mut segments, mut start) = (Vec::new(), 0);
        for checked_call in checked.iter().copied().map(Some).chain(rest) {
            let end = checked_call.map_or(whole.calls.len(), |call| call + 1);
            segments.push(Segment { schedule: self.plan.schedules.len(), checked_call });
            self.plan.schedules.push(Schedule { calls: whole.calls[start..end].to_vec(), ..whole });
            if let Some(code) = &mut self.code {
                code.schedules.push(code.schedules[index].clone());
            }
            start = end;
        }
        segments
    }
}

//! A softmax over some of a query's keys, and how two of them merge.

use crate::math;
use crate::simd::MulAdd;

/// The floats after a row's weighted sum of values, which hold its peak score and its total weight. They fill
/// a cache line.
pub const TRAILER: usize = 16;

/// Turns scores into weights, of which the largest is one, and describes them in the row's trailer.
#[inline(always)]
pub fn weigh(fma: MulAdd, scores: &mut [f32], row: &mut [f32]) {
    // With no key in sight, this floor makes every weight zero instead of NaN.
    let peak = math::peak(scores).max(f32::MIN);
    for score in scores.iter_mut() {
        *score = math::exp(fma, *score - peak);
    }
    let (_, stored_peak, total) = split(row);
    (*stored_peak, *total) = (peak, math::reduce(scores, 0.0, |x| x, |a, b| a + b));
}

/// Makes a row that covers no keys. Merging with it changes nothing, not even a bit.
pub fn clear(row: &mut [f32]) {
    row.fill(0.0);
    *split(row).1 = f32::MIN;
}

/// Makes `row` cover the keys of `later` too.
#[inline(always)]
pub fn merge(fma: MulAdd, row: &mut [f32], later: &[f32]) {
    let ((sums, peak, total), (later, trailer)) = (split(row), later.split_at(later.len() - TRAILER));
    let decay = math::exp(fma, -(*peak - trailer[0]).abs());
    let (scale, later_scale) = if *peak < trailer[0] { (decay, 1.0) } else { (1.0, decay) };
    for (sum, later) in sums.iter_mut().zip(later) {
        *sum = *sum * scale + later * later_scale;
    }
    (*peak, *total) = (peak.max(trailer[0]), *total * scale + trailer[1] * later_scale);
}

/// Writes the weighted mean of the values.
#[inline(always)]
pub fn finish(row: &mut [f32], out: &mut [f32]) {
    let (sums, _, &mut total) = split(row);
    out.iter_mut().zip(sums).for_each(|(out, sum)| *out = *sum / total);
}

/// The sums, the peak and the total.
#[inline(always)]
fn split(row: &mut [f32]) -> (&mut [f32], &mut f32, &mut f32) {
    let (sums, trailer) = row.split_at_mut(row.len() - TRAILER);
    let (peak, total) = trailer.split_at_mut(1);
    (sums, &mut peak[0], &mut total[0])
}

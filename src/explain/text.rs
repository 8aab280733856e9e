//! An explanation for a terminal. Tabs separate the cells of its tables.

use std::fmt::{self, Display, Formatter};

use indicatif::HumanBytes;
use itertools::Itertools;

use super::Explanation;
use super::bucket::{BucketReport, FormReport, KernelReport};
use super::memory::MemoryPlan;

/// Beside the chosen form and the original. The page has them all.
const RUNNERS_UP: usize = 2;

impl Display for Explanation {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "{}\n{}\n\n{}", self.model, self.summary, self.memory)?;
        writeln!(
            f,
            "Figures are for one call in a full step, with contexts and prompts of {} tokens.",
            self.context
        )?;
        self.buckets.iter().try_for_each(|bucket| write!(f, "\n{bucket}"))
    }
}

impl Display for MemoryPlan {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match &self.card {
            Some((name, bytes)) => writeln!(f, "Memory on one {name} of {}", HumanBytes(*bytes as u64))?,
            None => writeln!(f, "Memory")?,
        }
        for (part, bytes) in &self.parts {
            writeln!(f, "  {part}\t{}", HumanBytes(*bytes as u64))?;
        }
        writeln!(f, "{}", self.capacity)
    }
}

impl Display for BucketReport {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{}: {} kernels, {:.3} ms estimated", self.name, self.calls, self.estimated_ns / 1e6)?;
        if let Some(ns) = self.measured_ns {
            write!(f, ", {:.3} ms measured", ns / 1e6)?;
        }
        writeln!(f, "\n  TIMES\tµS\tMB\tGFLOP\tREGISTERS\tKERNEL")?;
        for group in &self.groups {
            for (index, kernel) in group.kernels.iter().enumerate() {
                let times = if index == 0 { group.repeats.to_string() } else { "│".into() };
                write!(f, "  {times}\t{kernel}")?;
            }
        }
        writeln!(f, "  Rules: {}", self.rules.join(", "))?;
        for forms in self.forms.chunk_by(|a, b| a.function == b.function) {
            writeln!(f, "  Forms of {}:", forms[0].function)?;
            let is_shown =
                |(rank, form): &(usize, &FormReport)| *rank <= RUNNERS_UP || form.rewrites.is_empty();
            for (_, form) in forms.iter().enumerate().filter(is_shown) {
                let cost =
                    if form.is_chosen { "chosen".into() } else { format!("{:+.2} µs", form.extra_ns / 1e3) };
                let rewrites =
                    if form.rewrites.is_empty() { "as written".into() } else { form.rewrites.join(", ") };
                writeln!(f, "    {cost}\t{rewrites}")?;
            }
        }
        Ok(())
    }
}

impl Display for KernelReport {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let measured = self.measured_ns.map_or(String::new(), |ns| format!(" ({:.1} measured)", ns / 1e3));
        let registers = self.launches.iter().filter_map(|(launch, _)| launch.registers).join(", ");
        writeln!(
            f,
            "{:.1}{measured}\t{:.2}\t{:.3}\t{registers}\t{}",
            self.estimated_ns / 1e3,
            self.bytes as f64 / 1e6,
            self.flops as f64 / 1e9,
            self.ops.join(" ")
        )?;
        // A tab in a tensor's name must not start a cell.
        let modules = (!self.modules.is_empty()).then(|| self.modules.join(", ").escape_debug().to_string());
        modules.iter().chain(&self.tiling).try_for_each(|detail| writeln!(f, "  │\t\t\t\t\t  {detail}"))
    }
}

//! Runs each file in `golden/` through the passes on its `; run:` line. `BLESS=1` rewrites the expectations.

use std::fs;

use ingot_ir::interpret::{Interpreter, Token, random_matrix, relative_error};
use ingot_ir::{Bucket, Module, Phase, Target};
use ingot_passes::{Optimised, Pass};
use itertools::Itertools;

const SEPARATOR: &str = ";--- expect\n";

#[test]
fn goldens() {
    let paths = fs::read_dir("golden").unwrap().map(|entry| entry.unwrap().path()).sorted().collect_vec();
    assert!(!paths.is_empty());
    let mut stale = Vec::new();
    for path in paths {
        let file = fs::read_to_string(&path).unwrap();
        let input = file.split(SEPARATOR).next().unwrap();
        let output = run(input, &path.display().to_string());
        let blessed = format!(
            "{input}{SEPARATOR}{}",
            output.lines().map(|line| format!("; {line}").trim_end().to_owned() + "\n").join("")
        );
        if std::env::var_os("BLESS").is_some() {
            fs::write(&path, blessed).unwrap();
        } else if blessed != file {
            stale.push(format!("{} now gives\n{output}", path.display()));
        }
    }
    assert!(stale.is_empty(), "{}\nIf that is intended, run again with BLESS=1.", stale.join("\n"));
}

fn run(input: &str, name: &str) -> String {
    let flags = input.lines().find_map(|line| line.strip_prefix("; run:")).expect("a run line");
    let flag = |name: &str| flags.split_whitespace().skip_while(|&word| word != name).nth(1);
    let passes: Vec<Pass> = flag("--passes").unwrap().split(',').map(|pass| pass.parse().unwrap()).collect();
    let bucket: Option<Bucket> = flag("--bucket").map(|bucket| bucket.parse().unwrap());
    let mut target: Target = flag("--target").unwrap_or("sm_90").parse().unwrap();
    target.launch_ns = flag("--launch-ns").map_or(target.launch_ns, |ns| ns.parse().unwrap());

    let before: Module = input.parse().unwrap_or_else(|error| panic!("{name}: {error:#}"));
    let ranks = flag("--tensor-parallel-size").map_or(2, |ranks| ranks.parse().unwrap());
    let optimised = Optimised::new(before.clone()).with_ranks(ranks).run(&passes, &target, bucket).unwrap();
    let output = optimised.to_string();
    let after: Module = output.parse().unwrap();

    // Rewriting moves roundings, each worth up to 2⁻⁹ in bf16. Only a stated tolerance allows another pass
    // to change a bit.
    let usual = if passes.contains(&Pass::Rewrite) { 4.0 / 512.0 } else { 0.0 };
    let stated = input.lines().find_map(|line| line.strip_prefix("; tolerance: "));
    let tolerance = stated.map_or(usual, |tolerance| tolerance.parse().unwrap());
    let is_decode = bucket.is_some_and(|bucket| bucket.phase == Phase::Decode);
    let tokens = (0..4)
        .map(|position| Token {
            id: position as u32,
            sequence: 0,
            position,
            is_output: is_decode || position % 2 == 1,
        })
        .collect_vec();
    let [expected, actual] = [before, after]
        .map(|module| Interpreter::new(&module, |name, ty| random_matrix(name, ty, 4)).step(&tokens));
    for (actual, expected) in actual.iter().zip_eq(&expected) {
        let error = relative_error(actual, expected);
        assert!(error <= tolerance, "{name}: the passes changed a result by {error:e}");
    }
    output
}

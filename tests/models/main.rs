//! The binary, as it finds, compiles and loads models.

mod artifacts;
mod bad_input;
mod cache;
mod explain;
mod hub;
mod parallel;
mod quantisation;
mod traffic;
mod tuning;
mod verify;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use ingot::codegen::Nvrtc;
use serde_json::Value;
use tempfile::TempDir;

const FIXTURES: &str = "tests/fixtures";
const HIT: &str = "compile cache hit";

/// `INGOT_BINARY`, or else the `ingot` in this test's folder or one above it. The test may have been copied from
/// the machine that built it.
fn binary() -> PathBuf {
    let nearest = || {
        env::current_exe().ok()?.ancestors().map(|folder| folder.join("ingot")).find(|path| path.is_file())
    };
    let path = env::var_os("INGOT_BINARY").map(PathBuf::from).or_else(nearest);
    fs::canonicalize(path.expect("INGOT_BINARY must name the binary")).unwrap()
}

/// A working directory with its own caches, which sees no GPU and no Hub.
struct Sandbox {
    folder: TempDir,
    variables: Vec<(&'static str, String)>,
}

struct Outcome {
    stdout: String,
    log: String,
}

impl Sandbox {
    /// Holds a copy of this fixture in the folder `model`.
    fn with(fixture: &str) -> Self {
        let sandbox = Self { folder: TempDir::new().unwrap(), variables: Vec::new() };
        sandbox.copy(fixture, "model");
        sandbox
    }

    /// Lets it see the GPU that the tests see.
    fn with_gpu(mut self) -> Self {
        self.variables.push(("CUDA_VISIBLE_DEVICES", env::var("CUDA_VISIBLE_DEVICES").unwrap_or("0".into())));
        self.lend_nvrtc();
        self
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn copy(&self, fixture: &str, name: &str) {
        fs::create_dir(self.path(name)).unwrap();
        for file in fs::read_dir(Path::new(FIXTURES).join(fixture)).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), self.path(name).join(file.file_name())).unwrap();
        }
    }

    fn edit(&self, file: &str, change: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = fs::read(self.path(file)).unwrap();
        change(&mut bytes);
        fs::write(self.path(file), bytes).unwrap();
    }

    fn configure(&self, model: &str, key: &str, value: Value) {
        self.edit(&format!("{model}/config.json"), |bytes| {
            let mut config: Value = serde_json::from_slice(bytes).unwrap();
            config[key] = value;
            *bytes = config.to_string().into_bytes();
        });
    }

    /// Links to NVRTC's wheel, if this machine needs one, and returns the links.
    fn lend_nvrtc(&self) -> Vec<PathBuf> {
        Nvrtc::find(&ingot::cache_dir()).unwrap();
        fs::create_dir_all(self.path("cache")).unwrap();
        let link = |wheel: fs::DirEntry| {
            let link = self.path("cache").join(wheel.file_name());
            std::os::unix::fs::symlink(wheel.path(), &link).unwrap();
            link
        };
        let entries = fs::read_dir(ingot::cache_dir()).into_iter().flatten().map(Result::unwrap);
        entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("nvrtc-")).map(link).collect()
    }

    fn command(&self, words: &str) -> Command {
        let mut command = Command::new(binary());
        command
            .args(words.split_whitespace())
            .current_dir(&self.folder)
            .envs([("INGOT_CACHE_DIR", "cache"), ("HF_HUB_CACHE", "hub"), ("HF_TOKEN", "test")])
            .envs([("HF_HUB_OFFLINE", "1"), ("CUDA_VISIBLE_DEVICES", "")])
            .envs(self.variables.clone());
        command
    }

    /// Runs `ingot` with these words, and expects this exit code.
    #[track_caller]
    fn run_to(&self, code: i32, words: &str) -> Outcome {
        let output = self.command(words).output().unwrap();
        let [stdout, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(output.status.code(), Some(code), "ingot {words}\n{log}");
        Outcome { stdout, log }
    }

    #[track_caller]
    fn run(&self, words: &str) -> Outcome {
        self.run_to(0, words)
    }

    /// The greedy text of a model, given as its name and any flags.
    #[track_caller]
    fn generate(&self, model: &str) -> Outcome {
        self.run(&generate(model))
    }

    /// Expects a failure whose last line names the cause.
    #[track_caller]
    fn refuses(&self, words: &str, cause: &str) {
        let Outcome { stdout, log } = self.run_to(1, words);
        assert!(log.lines().last().is_some_and(|line| line.contains(cause)), "ingot {words}\n{log}");
        assert_eq!(stdout, "");
    }
}

impl Outcome {
    #[track_caller]
    fn prints(self, expected: &str) -> Self {
        assert!(self.stdout.contains(expected), "no `{expected}` in:\n{}", self.stdout);
        self
    }

    #[track_caller]
    fn logs(self, expected: &str) -> Self {
        assert!(self.log.contains(expected), "no `{expected}` in:\n{}", self.log);
        self
    }
}

fn generate(model: &str) -> String {
    format!("generate {model} --prompt Hello --max-tokens 8 --temperature 0")
}

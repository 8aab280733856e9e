//! The engine's promises to its callers: no reader can stall it, and no failure leaves one waiting.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use anyhow::{Result, bail};
use ingot_ir::Bucket;
use ingot_runtime::engine::{Engine, EngineOptions, MAX_UNREAD_UPDATES, Observer, SubmitError, Updates};
use ingot_runtime::request::{Event, Grammar, Guide, Request};
use ingot_runtime::scheduler::{Batch, Load};
use ingot_runtime::step::{Capacity, Executor, Sample, Step};
use tokio::sync::watch;

use crate::mock::{self, Mock, request};

/// Runs a hook before each step finishes.
struct Hooked<F>(Mock, F);

impl<F: FnMut() -> Result<()> + Send> Executor for Hooked<F> {
    fn capacity(&self) -> &Capacity {
        self.0.capacity()
    }

    fn launch(&mut self, step: &Step) -> Result<()> {
        self.0.launch(step)
    }

    fn finish(&mut self) -> Result<Vec<Sample>> {
        self.1()?;
        self.0.finish()
    }

    fn logits(&mut self) -> Result<Vec<Vec<f32>>> {
        self.0.logits()
    }
}

struct LoadWatcher(watch::Sender<Load>);

impl Observer for LoadWatcher {
    fn launched(&self, _: &Batch, _: Bucket) {}

    fn load_changed(&self, load: Load) {
        self.0.send_replace(load);
    }
}

fn start(hook: impl FnMut() -> Result<()> + Send + 'static) -> (Engine, watch::Receiver<Load>) {
    let (sender, load) = watch::channel(Load::default());
    let options =
        EngineOptions { prefix_caching: true, max_queued: 2, step_timeout: Duration::from_millis(50) };
    (
        Engine::start(Box::new(Hooked(Mock::new(256), hook)), options, Arc::new(LoadWatcher(sender)))
            .unwrap(),
        load,
    )
}

/// The tokens that arrive, and the failure that ends them, if one does.
async fn read(mut updates: Updates) -> (Vec<u32>, Option<String>) {
    let mut tokens = Vec::new();
    while let Some(update) = updates.next().await {
        match update.event {
            Event::Token { id, .. } => tokens.push(id),
            Event::Unsatisfiable(reason) | Event::Failed(reason) => return (tokens, Some(reason)),
            _ => {}
        }
    }
    (tokens, None)
}

#[tokio::test]
async fn a_reader_that_falls_behind_is_cancelled_and_others_go_on() {
    let (engine, _) = start(|| Ok(()));
    let unread = engine.submit(vec![request(0..4, 3 * MAX_UNREAD_UPDATES)]).unwrap();
    for _ in 0..2 * MAX_UNREAD_UPDATES / 512 {
        let other = request(1..9, 512);
        assert_eq!(read(engine.submit(vec![other.clone()]).unwrap()).await, (mock::expected(&other).0, None));
    }
    let (tokens, failure) = read(unread).await;
    assert_eq!(tokens.len(), MAX_UNREAD_UPDATES - 1);
    assert!(failure.unwrap().contains("too slowly"));
}

#[tokio::test]
async fn the_queue_is_bounded_and_dropping_a_request_frees_its_place() {
    let (proceed, gate) = mpsc::channel::<()>();
    let (engine, mut load) = start(move || {
        gate.recv().ok();
        Ok(())
    });
    let mut all = engine.submit(vec![request(0..4, 9000); engine.seats()]).unwrap();
    all.next().await.unwrap();
    assert!(matches!(engine.submit(vec![request(0..4, 1)]), Err(SubmitError::QueueFull)));

    drop((all, proceed));
    load.wait_for(|load| *load == Load::default()).await.unwrap();
    assert_eq!(read(engine.submit(vec![request(0..4, 1)]).unwrap()).await.0.len(), 1);
}

#[tokio::test]
async fn a_device_fault_or_a_panic_fails_every_request() {
    type Hook = fn() -> Result<()>;
    let hooks: [(Hook, _); 2] = [(|| bail!("bad address"), "bad address"), (|| panic!(), "panicked")];
    for (hook, reason) in hooks {
        let (engine, _) = start(hook);
        let failure = read(engine.submit(vec![request(0..4, 9)]).unwrap()).await.1.unwrap();
        assert!(failure.contains(reason), "{failure}");
        assert_eq!(engine.supervise().await, failure);
        assert!(matches!(engine.submit(vec![request(0..4, 1)]), Err(SubmitError::Stopped(_))));
    }
}

#[tokio::test]
async fn an_engine_can_be_dropped_the_moment_that_it_falls_idle() {
    for _ in 0..500 {
        let (engine, _) = start(|| Ok(()));
        assert_eq!(read(engine.submit(vec![request(0..4, 1)]).unwrap()).await.0.len(), 1);
    }
}

#[tokio::test]
async fn a_hung_device_stops_the_engine() {
    let (_never, gate) = mpsc::channel::<()>();
    let (engine, _) = start(move || Ok(gate.recv()?));
    let updates = engine.submit(vec![request(0..4, 9)]).unwrap();
    assert!(engine.supervise().await.contains("has not answered"));
    assert!(read(updates).await.1.unwrap().contains("has not answered"));
}

/// Allows 1, 2, 3 and so on, each once it is given leave, and fails when no more leave can come.
#[derive(Clone)]
struct Counting(Arc<Mutex<mpsc::Receiver<()>>>);

impl Grammar for Counting {
    fn start(&self) -> Box<dyn Guide> {
        Box::new(self.clone())
    }
}

impl Guide for Counting {
    fn advance(&mut self, token: Option<u32>) -> Result<Vec<u32>> {
        self.0.lock().unwrap().recv()?;
        Ok(vec![2 << token.unwrap_or(0)])
    }
}

#[tokio::test]
async fn a_slow_or_failing_grammar_affects_only_its_own_sequence() {
    let (engine, _) = start(|| Ok(()));
    let (leave, gate) = mpsc::channel();
    let grammar = Arc::new(Counting(Arc::new(Mutex::new(gate))));
    let guided = engine.submit(vec![Request { grammar: Some(grammar), ..request(0..4, 9) }]).unwrap();
    assert_eq!(read(engine.submit(vec![request(0..4, 20)]).unwrap()).await.0.len(), 20);

    (0..3).for_each(|_| leave.send(()).unwrap());
    drop(leave);
    let (tokens, failure) = read(guided).await;
    assert_eq!(tokens, [1, 2, 3]);
    assert!(failure.unwrap().contains("grammar"));
}

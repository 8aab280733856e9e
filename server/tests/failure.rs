//! A device fault, seen from outside.

mod support;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;

use anyhow::anyhow;
use ingot_runtime::ranks::Ranks;
use ingot_runtime::step::Executor;
use support::{IdleModel, serve};

#[test]
fn a_fault_ends_the_stream_fails_health_and_stops_the_server() {
    let mut steps = 0..3;
    let work = move || steps.next().map(drop).ok_or_else(|| anyhow!("an illegal address"));
    check_fourth_step_fails(IdleModel::new(1, work), "an illegal address");
}

#[test]
fn a_failed_rank_stops_the_server_although_the_others_wait_for_it() {
    let load = |rank| {
        let mut steps = 0..3;
        let work = move || match (steps.next(), rank) {
            (Some(_), _) => Ok(()),
            (None, 1) => panic!("an illegal address"),
            (None, _) => wait_for_ever(),
        };
        move || Ok(IdleModel::new(1, work))
    };
    check_fourth_step_fails(Ranks::start([0, 1, 2].map(load)).unwrap(), "rank 1 failed: it panicked");
}

#[test]
fn a_rank_that_cannot_load_fails_the_start_although_the_others_wait_for_it() {
    type Model = IdleModel<fn() -> anyhow::Result<()>>;
    let load = |rank| move || if rank == 1 { Err(anyhow!("no memory")) } else { wait_for_ever() };
    let error = Ranks::start::<Model>([0, 1].map(load)).err().unwrap();
    assert_eq!(format!("{error:#}"), "rank 1 failed: no memory");
}

/// As a rank does inside a collective that another never joins.
fn wait_for_ever() -> ! {
    loop {
        thread::park();
    }
}

fn check_fourth_step_fails(model: impl Executor + 'static, cause: &str) {
    let (address, server) = serve(model);
    let body = r#"{"prompt": [5], "stream": true}"#;
    let send = |route: &str, body: &str| {
        let (mut client, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
        write!(client, "{route} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        client.read_to_string(&mut reply).unwrap();
        reply
    };
    let reply = send("POST /v1/completions", body);
    assert!(send("GET /health", "").starts_with("HTTP/1.0 503"));

    let events: Vec<_> = reply.split("data: ").skip(1).collect();
    assert_eq!(events.len(), 5, "{reply}");
    assert!(events[3].starts_with(&format!(r#"{{"error":{{"message":"the engine failed: {cause}""#)));
    assert_eq!(events[4], "[DONE]\n\n");
    assert!(server.join().unwrap().unwrap_err().to_string().contains(cause));
    assert!(TcpStream::connect(address).is_err());
}

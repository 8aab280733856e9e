//! A device fault, seen from outside.

mod support;

use std::io::{Read, Write};
use std::net::TcpStream;

use support::{IdleModel, serve};

#[test]
fn a_fault_ends_the_stream_fails_health_and_stops_the_server() {
    let mut steps = 0..3;
    let (address, server) = serve(IdleModel::new(1, move || {
        steps.next().map(drop).ok_or_else(|| anyhow::anyhow!("an illegal address"))
    }));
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
    assert!(events[3].starts_with(r#"{"error":{"message":"the engine failed: an illegal address""#));
    assert_eq!(events[4], "[DONE]\n\n");
    assert!(server.join().unwrap().unwrap_err().to_string().contains("an illegal address"));
    assert!(TcpStream::connect(address).is_err());
}

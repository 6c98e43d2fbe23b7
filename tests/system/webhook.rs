//! A receiver for the server's webhook.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
};

use crate::support::*;

pub struct Webhook {
    port: u16,
    inbox: Arc<Mutex<Inbox>>,
}

struct Inbox {
    status: u16,
    /// Those that were answered with 200.
    messages: Vec<Value>,
}

fn read_body(stream: &TcpStream) -> Option<Value> {
    let mut reader = BufReader::new(stream);
    let head: Vec<String> =
        (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok())?;
    serde_json::from_reader(reader.take(length)).ok()
}

impl Webhook {
    pub const SECRET_PATH: &str = "/T000/hunter2";

    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let inbox = Arc::new(Mutex::new(Inbox { status: 200, messages: Vec::new() }));
        let shared = inbox.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let body = read_body(&stream);
                let mut inbox = shared.lock().unwrap();
                if inbox.status == 200 {
                    inbox.messages.extend(body);
                }
                let _ = write!(stream, "HTTP/1.1 {} X\r\ncontent-length: 0\r\n\r\n", inbox.status);
            }
        });
        Self { port, inbox }
    }

    pub fn config(&self) -> String {
        format!("[notify]\nurl = 'http://127.0.0.1:{}{}'\n", self.port, Self::SECRET_PATH)
    }

    pub fn answer(&self, status: u16) {
        self.inbox.lock().unwrap().status = status;
    }

    /// Of every entry that it has taken, in order.
    pub fn codes(&self) -> Vec<String> {
        self.inbox.lock().unwrap().messages.iter().flat_map(codes_in).collect()
    }

    /// Waits for a message that has an entry with that code.
    #[track_caller]
    pub fn until_told(&self, code: &str) -> Value {
        let has_it = |message: &&Value| codes_in(message).iter().any(|other| other == code);
        eventually(code, || self.inbox.lock().unwrap().messages.iter().find(has_it).cloned())
    }
}

fn codes_in(message: &Value) -> Vec<String> {
    message["Entries"]
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| entry["Code"].as_str().unwrap().into())
        .collect()
}

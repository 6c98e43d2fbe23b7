//! A TCP relay that a test can cut, and whose traffic it can read.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

/// While one is set, bytes in that direction are held back. They arrive late once it is cleared.
#[derive(Default)]
pub struct Cut {
    pub requests: AtomicBool,
    pub replies: AtomicBool,
    /// If it is set, all that clients send is added to it.
    pub sent: Option<Mutex<Vec<u8>>>,
}

fn pump(mut from: TcpStream, mut to: TcpStream, is_cut: impl Fn(&[u8]) -> bool + Send + 'static) {
    to.set_nodelay(true).unwrap();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(size @ 1..) = from.read(&mut buffer) {
            let mut received = &buffer[..size];
            while is_cut(std::mem::take(&mut received)) {
                thread::sleep(Duration::from_millis(10));
            }
            if to.write_all(&buffer[..size]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}

pub fn relay(host: &str, target: String, cut: Arc<Cut>) -> String {
    let listener = TcpListener::bind((host, 0)).unwrap();
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(&target) else { continue };
            let out = cut.clone();
            let back = cut.clone();
            pump(near.try_clone().unwrap(), far.try_clone().unwrap(), move |bytes| {
                if let Some(sent) = &out.sent {
                    sent.lock().unwrap().extend(bytes);
                }
                out.requests.load(SeqCst)
            });
            pump(far, near, move |_| back.replies.load(SeqCst));
        }
    });
    address
}

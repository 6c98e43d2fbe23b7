//! The few fields of etcd's v3 API that are used. A lone optional field stands for a `oneof`.

use prost::Message;

#[derive(Clone, Message)]
pub struct Header {
    #[prost(int64, tag = "3")]
    pub revision: i64,
}

/// Any reply whose content does not matter.
#[derive(Clone, Message)]
pub struct Ignored {}

#[derive(Clone, Message)]
pub struct Entry {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(int64, tag = "2")]
    pub created: i64,
    #[prost(int64, tag = "3")]
    pub modified: i64,
    #[prost(bytes = "vec", tag = "5")]
    pub value: Vec<u8>,
    #[prost(int64, tag = "6")]
    pub lease: i64,
}

#[derive(Clone, Message)]
pub struct Range {
    #[prost(bytes = "vec", tag = "1")]
    pub from: Vec<u8>,
    /// Not included. If empty, the range is the one key.
    #[prost(bytes = "vec", tag = "2")]
    pub to: Vec<u8>,
    #[prost(int64, tag = "3")]
    pub limit: i64,
    #[prost(int64, tag = "4")]
    pub revision: i64,
}

#[derive(Clone, Message)]
pub struct RangeResponse {
    #[prost(message, required, tag = "1")]
    pub header: Header,
    #[prost(message, repeated, tag = "2")]
    pub entries: Vec<Entry>,
    #[prost(bool, tag = "3")]
    pub more: bool,
}

#[derive(Clone, Message)]
pub struct Put {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub value: Vec<u8>,
    #[prost(int64, tag = "3")]
    pub lease: i64,
}

/// The keys to delete or to watch.
#[derive(Clone, Message)]
pub struct Span {
    #[prost(bytes = "vec", tag = "1")]
    pub from: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub to: Vec<u8>,
}

#[derive(Clone, Message)]
pub struct Op {
    #[prost(message, optional, tag = "2")]
    put: Option<Put>,
    #[prost(message, optional, tag = "3")]
    delete: Option<Span>,
}

impl Op {
    pub fn put(key: Vec<u8>, value: Vec<u8>, lease: i64) -> Self {
        Self { put: Some(Put { key, value, lease }), delete: None }
    }

    pub fn delete(from: Vec<u8>, to: Vec<u8>) -> Self {
        Self { put: None, delete: Some(Span { from, to }) }
    }
}

/// A test for equality. A missing key has revision 0.
#[derive(Clone, Message)]
pub struct Compare {
    #[prost(int32, tag = "2")]
    target: i32,
    #[prost(bytes = "vec", tag = "3")]
    key: Vec<u8>,
    #[prost(int64, optional, tag = "5")]
    created: Option<i64>,
    #[prost(int64, optional, tag = "6")]
    modified: Option<i64>,
}

impl Compare {
    pub fn created_at(key: Vec<u8>, revision: i64) -> Self {
        Self { target: 1, key, created: Some(revision), modified: None }
    }

    pub fn modified_at(key: Vec<u8>, revision: i64) -> Self {
        Self { target: 2, key, created: None, modified: Some(revision) }
    }
}

#[derive(Clone, Message)]
pub struct Txn {
    #[prost(message, repeated, tag = "1")]
    pub when: Vec<Compare>,
    #[prost(message, repeated, tag = "2")]
    pub then: Vec<Op>,
}

#[derive(Clone, Message)]
pub struct TxnResponse {
    #[prost(message, required, tag = "1")]
    pub header: Header,
    #[prost(bool, tag = "2")]
    pub succeeded: bool,
}

#[derive(Clone, Message)]
pub struct Deleted {
    #[prost(message, required, tag = "1")]
    pub header: Header,
}

#[derive(Clone, Message)]
pub struct Watch {
    #[prost(message, required, tag = "1")]
    pub create: Span,
}

#[derive(Clone, Message)]
pub struct Grant {
    #[prost(int64, tag = "1")]
    pub seconds: i64,
}

#[derive(Clone, Message)]
pub struct LeaseId {
    #[prost(int64, tag = "1")]
    pub id: i64,
}

#[derive(Clone, Message)]
pub struct Granted {
    #[prost(int64, tag = "2")]
    pub id: i64,
    /// Not above zero if the lease has expired.
    #[prost(int64, tag = "3")]
    pub seconds: i64,
}

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct Login {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub password: String,
}

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct LoggedIn {
    #[prost(string, tag = "2")]
    pub token: String,
}

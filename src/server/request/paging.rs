//! The order and the pages of a listing.

use std::{fmt, str::FromStr, sync::Arc};

use serde_json::Value;
use unmoor_state::model::{Index, Name, State};
use uuid::Uuid;

use super::QueryParams;
use crate::{
    api::Error,
    server::{
        listing::listing,
        reply::{ApiResult, Reply},
    },
};

/// Where a job or a volume stands in a listing. Its token is `NAMESPACE.ID`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct ByName {
    pub namespace: Name,
    pub id: Name,
}

impl fmt::Display for ByName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.namespace, self.id)
    }
}

impl FromStr for ByName {
    type Err = std::convert::Infallible;

    fn from_str(token: &str) -> Result<Self, Self::Err> {
        let (namespace, id) = token.split_once('.').unwrap_or((token, ""));
        Ok(Self { namespace: namespace.into(), id: id.into() })
    }
}

/// Where a record stands in a listing that shows the oldest first. Its token is `INDEX.ID`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ByAge {
    pub create_index: Index,
    pub id: Uuid,
}

impl fmt::Display for ByAge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.create_index, self.id)
    }
}

impl FromStr for ByAge {
    type Err = ();

    fn from_str(token: &str) -> Result<Self, ()> {
        let (create_index, id) = token.split_once('.').ok_or(())?;
        Ok(Self { create_index: create_index.parse().map_err(drop)?, id: id.parse().map_err(drop)? })
    }
}

impl QueryParams {
    /// The page that `next_token`, `per_page` and `reverse` ask for. `items` is the whole listing, by
    /// ascending position. A token is the position at which a page begins, so it outlives that record.
    pub fn page<'s, T: Send + Sync + 'static, Position: Ord + fmt::Display + FromStr>(
        &self,
        state: &Arc<State>,
        index: Index,
        items: impl Iterator<Item = &'s Arc<T>>,
        position: impl Fn(&T) -> Position,
        show: impl Fn(&State, &T) -> Value + Send + 'static,
    ) -> ApiResult {
        let start: Option<Position> = self.page_start()?;
        if self.flag("reverse")? {
            let is_remaining = |item: &&Arc<T>| start.as_ref().is_none_or(|start| position(item) <= *start);
            let remaining: Vec<&Arc<T>> = items.take_while(is_remaining).collect();
            return self.first_page(state, index, remaining.into_iter().rev(), position, show);
        }
        let was_shown = |item: &&Arc<T>| start.as_ref().is_some_and(|start| position(item) < *start);
        self.first_page(state, index, items.skip_while(was_shown), &position, show)
    }

    /// The same for `items` in the order of their IDs. As in Nomad, they keep that order if the request
    /// has a `prefix`, and otherwise the oldest comes first.
    pub fn page_by_age<'s, T: Send + Sync + 'static>(
        &self,
        state: &Arc<State>,
        index: Index,
        items: impl Iterator<Item = &'s Arc<T>>,
        position: impl Fn(&T) -> ByAge,
        show: impl Fn(&State, &T) -> Value + Send + 'static,
    ) -> ApiResult {
        if !self.prefix().is_empty() {
            return self.page(state, index, items, |item| position(item).id, show);
        }
        let is_reversed = self.flag("reverse")?;
        let order = |a: &ByAge, b: &ByAge| if is_reversed { b.cmp(a) } else { a.cmp(b) };
        let start: Option<ByAge> = self.page_start()?;
        let mut remaining: Vec<(ByAge, &Arc<T>)> = items
            .map(|item| (position(item), item))
            .filter(|(at, _)| start.is_none_or(|start| order(at, &start).is_ge()))
            .collect();
        // Only this page and the first entry of the next are sorted.
        let size = self.page_size()?;
        if size < remaining.len() {
            remaining.select_nth_unstable_by(size, |(a, _), (b, _)| order(a, b));
            remaining.truncate(size + 1);
        }
        remaining.sort_unstable_by(|(a, _), (b, _)| order(a, b));
        self.first_page(state, index, remaining.into_iter().map(|(_, item)| item), position, show)
    }

    fn page_start<Position: FromStr>(&self) -> Result<Option<Position>, Error> {
        self.parsed("next_token", "the token of an earlier page of this listing")
    }

    fn page_size(&self) -> Result<usize, Error> {
        Ok(self.parsed("per_page", "a whole number")?.filter(|size| *size > 0).unwrap_or(usize::MAX))
    }

    fn first_page<'s, T: Send + Sync + 'static, Position: fmt::Display>(
        &self,
        state: &Arc<State>,
        index: Index,
        items: impl Iterator<Item = &'s Arc<T>>,
        position: impl Fn(&T) -> Position,
        show: impl Fn(&State, &T) -> Value + Send + 'static,
    ) -> ApiResult {
        let mut items = items.fuse();
        let reply = listing(state, index, items.by_ref().take(self.page_size()?), show)?;
        Ok(Reply { next_token: items.next().map(|item| position(item).to_string()), ..reply })
    }
}

//! Hands each request to the role that serves it.

use std::rc::Rc;

use futures::FutureExt;
use futures::future::LocalBoxFuture;

use crate::protocol::Core;
use crate::protocol::message::{Reply, Request};
use crate::{RankId, Result};

impl Core {
    /// Boxed, because serving a request may call this rank again.
    pub(in crate::protocol) fn serve(
        self: Rc<Self>,
        from: RankId,
        request: Request,
    ) -> LocalBoxFuture<'static, Result<Reply>> {
        async move {
            match request {
                Request::Ping => {}
                Request::Ask(file, ask) => {
                    return self.serve_ask(from, file, ask).await.map(Reply::Answer);
                }
                Request::Cut(cut) => {
                    let (origins, quiet) = self.answer_cut(cut).await;
                    return Ok(Reply::Cut { origins, quiet });
                }
                Request::Notice(notice) => {
                    self.take_notice(&notice);
                    self.set_relay(notice.file, None);
                }
                Request::Unwritten(notice) => self.take_unwritten(&notice),
                Request::Gone { file, discard } => self.take_gone(file, discard),
                Request::Stage { file, epoch, blocks } => {
                    return self.serve_stage(from, file, epoch, blocks).await;
                }
                Request::Write(ticket, pin) => self.serve_write(ticket, pin).await?,
                Request::Discard(ticket) => {
                    self.holds.release(ticket.file, |hold| hold.ticket == ticket)
                }
                Request::Fetch { stream, from, len } => return self.serve_fetch(stream, from, len),
                Request::Relay { root, depth, legs } => {
                    return Ok(self.serve_relay(from, root, depth, legs).await);
                }
                Request::Petition(file, ask) => return Ok(self.serve_petition(file, ask).await),
                Request::Survey(cut) => return Ok(self.serve_survey(cut).await),
                Request::Merge(assignment) => {
                    return Box::pin(self.serve_merge(from, *assignment)).await;
                }
                Request::WriteEntry(file, head, entry) => {
                    self.write_entry(file, head, entry).await?
                }
                Request::Describe(key, window) => return self.serve_describe(key, window),
                Request::Round(call) => return self.serve_round(from, call).await,
                Request::Stripe { edition, number } => {
                    return self.serve_stripe(edition, number).await;
                }
            }
            Ok(Reply::Done)
        }
        .boxed_local()
    }
}

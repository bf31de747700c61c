// With `sample_use_retrieve_futures`, the server queues an event for each completed sample, and fails the session if
// an event expires unacknowledged. Results are still fetched from `retrieve_future`.
import { z } from "zod";
import type { Connection } from "./connection.ts";

const POLL_INTERVAL_MS = 2000;
const eventsSchema = z.object({ cursor: z.number() });

export class CompletionAcknowledger {
  private readonly connection: Connection;
  private readonly samplingSessionId: string;
  private readonly timer = setInterval(() => this.poll(), POLL_INTERVAL_MS).unref();
  private cursor = 0;
  private retrievedIds: string[] = [];

  constructor(connection: Connection, samplingSessionId: string) {
    this.connection = connection;
    this.samplingSessionId = samplingSessionId;
  }

  /** Lets the server delete the result of `requestId`. */
  markRetrieved(requestId: string): void {
    this.retrievedIds.push(requestId);
  }

  async close(): Promise<void> {
    clearInterval(this.timer);
    // The first poll reads the last cursor, and the second acknowledges it.
    await this.poll();
    await this.poll();
  }

  /** Never rejects: the next poll is the retry. */
  private async poll(): Promise<void> {
    const retrievedIds = this.retrievedIds.splice(0);
    const body = {
      target: { type: "sampling_session", sampling_session_id: this.samplingSessionId },
      prev_cursor: this.cursor,
      timeout: 0,
      retrieved_request_ids: retrievedIds,
    };
    const response = await this.connection.sendBestEffort({ path: "retrieve_futures", body });
    try {
      this.cursor = eventsSchema.parse(JSON.parse(`${response?.bytes}`)).cursor;
    } catch {
      this.retrievedIds = retrievedIds.concat(this.retrievedIds);
    }
  }
}

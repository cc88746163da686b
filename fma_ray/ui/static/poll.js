// This module repeats the panels' reads. Each panel has a loop of its own, so that a slow or failed
// read holds up no other panel.

import { HttpError, NetworkError } from "./api.js";
import { showText } from "./dom.js";

/** Calls `load` again and again while the tab is visible, and never twice at once. */
export class Poller {
  #load;
  #intervalMs;
  #timer = null;
  #isStarted = false;
  #latest = Promise.resolve();
  #isQueued = false;

  constructor(load, intervalMs) {
    this.#load = load;
    this.#intervalMs = intervalMs;
    document.addEventListener("visibilitychange", () => this.refresh());
  }

  start() {
    if (this.#isStarted) return;
    this.#isStarted = true;
    this.refresh();
  }

  stop() {
    this.#isStarted = false;
  }

  /** Load as soon as the load that is under way has ended, and return a promise of that. */
  refresh() {
    if (!this.#isQueued) {
      this.#isQueued = true;
      this.#latest = this.#latest.then(() => this.#run());
    }
    return this.#latest;
  }

  async #run() {
    this.#isQueued = false;
    clearTimeout(this.#timer);
    if (!this.#isStarted || document.hidden) return;
    await this.#load().catch(reportError);
    this.#timer = setTimeout(() => this.refresh(), this.#intervalMs);
  }
}

/** Return a panel's Poller, which shows the server's error in `problem` until a load succeeds. */
export function panelPoller(load, intervalMs, problem) {
  async function loadOrExplain() {
    try {
      await load();
      showText(problem, null);
    } catch (error) {
      if (error instanceof NetworkError || error.needsKey) return; // The header reports these.
      if (!(error instanceof HttpError)) throw error;
      problem.className = error.status === 404 ? "empty" : "problem"; // It may be turned off.
      showText(problem, error.message);
    }
  }
  return new Poller(loadOrExplain, intervalMs);
}

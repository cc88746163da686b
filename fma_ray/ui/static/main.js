// This is the page's entry point. It polls the server's status, passes that to the panels, and
// runs the other panels' own polls for as long as the server answers.

import { currentKey, get, HttpError, NetworkError, read } from "./api.js";
import { showDevices } from "./devices.js";
import { loadEvents } from "./events.js";
import {
  handleKeys,
  showConnected,
  showInferenceOnly,
  showLocked,
  showUnreachable,
} from "./header.js";
import { forgetLog, logPoller, showLogChoices } from "./log.js";
import { forgetTemporaryErrors, handleModelButtons, showModels } from "./models.js";
import { learnNames } from "./names.js";
import { Poller } from "./poll.js";
import { choicesInList, choicesInStatus, handlePrompts, showPromptChoices } from "./prompt.js";
import { requestsPoller, showRequestModels } from "./requests.js";
import { forgetReply, forgetTemporaryFailure } from "./reply.js";
import { forgetSpans, setLaunchers, timelinePoller } from "./timeline.js";
import { usagePoller } from "./usage.js";

const POLL_MS = 1000;
const panelPollers = [timelinePoller, requestsPoller, usagePoller, logPoller];
const statusPoller = new Poller(loadOrExplain, POLL_MS);

let wasCutOff = false; // Whether the last poll found the server away or locked.
let inferenceKey = null; // A key that is known to open no administration.

async function loadOrExplain() {
  const key = currentKey();
  try {
    await load(key);
    if (wasCutOff) {
      forgetTemporaryErrors();
      forgetTemporaryFailure();
    }
    wasCutOff = false;
  } catch (error) {
    if (!(error instanceof HttpError || error instanceof NetworkError)) throw error;
    stopPanels();
    // If the user has entered another key meanwhile, this error says nothing about that one.
    if (key !== currentKey()) return;
    wasCutOff = true;
    (error.needsKey ? showLocked : showUnreachable)(error);
  }
}

/** Show as much as `key` opens. */
async function load(key) {
  if (key !== inferenceKey) {
    try {
      return await loadStatus();
    } catch (error) {
      if (!key || error.status !== 403) throw error;
    }
  }
  stopPanels();
  inferenceKey = null;
  showPromptChoices(choicesInList(await get("v1/models")));
  inferenceKey = key;
  showInferenceOnly();
}

async function loadStatus() {
  const status = await read("status");
  // Colours are assigned in the config's order, so that a reload gives the same ones.
  learnNames(status.models.map(({ name }) => name));
  const { isNewHistory } = await loadEvents();
  if (isNewHistory) {
    forgetSpans();
    forgetLog();
  }
  showConnected(status);
  showDevices(status);
  setLaunchers(status.launchers);
  showModels(status);
  showPromptChoices(choicesInStatus(status));
  showRequestModels(status.models);
  showLogChoices(status.models);
  for (const poller of panelPollers) poller.start();
}

function stopPanels() {
  for (const poller of panelPollers) poller.stop();
}

handleKeys(() => {
  inferenceKey = null;
  forgetReply();
  statusPoller.refresh();
});
handleModelButtons(() => statusPoller.refresh());
handlePrompts();
statusPoller.start();

// Calls to the gateway, and the key for them.

import { $, show } from "./dom.js";

const KEY_ITEM = `fma-key:${location.pathname}`;
const WANTED =
  "This page needs the admin key (FMA_ADMIN_KEY) or the local admin token. " +
  "The inference key (FMA_API_KEY) does not open it.";
const READ_TIMEOUT_MS = 10_000;

let key = inStorage((storage) => storage.getItem(KEY_ITEM)) ?? "";
let refusedRoute = null;
let clockOffsetMs = 0;

export class Refusal extends Error {
  constructor({ status, headers }, message) {
    super(message);
    this.headers = headers;
    this.wantsKey = status === 401 || status === 403;
  }
}

/** The server's Unix time, since events carry that, and this machine's may be far off. */
export const now = () => (Date.now() + clockOffsetMs) / 1000;

export async function read(name, query = {}) {
  const signal = AbortSignal.timeout(READ_TIMEOUT_MS);
  const response = await call(`fma/v1/${name}`, `?${new URLSearchParams(query)}`, { signal });
  // The header counts whole seconds, and may be one behind.
  const offsetMs = Date.parse(response.headers.get("date")) + 1000 - Date.now();
  if (Math.abs(offsetMs - clockOffsetMs) > 3000) clockOffsetMs = offsetMs;
  return response.json();
}

export function post(route, body, signal) {
  const headers = { "content-type": "application/json" };
  return call(route, "", { method: "POST", body: JSON.stringify(body), headers, signal });
}

export function whenKeyIsGiven(then) {
  $("key-form").addEventListener("submit", (event) => {
    event.preventDefault();
    key = $("key").value.trim();
    inStorage((storage) => storage.setItem(KEY_ITEM, key));
    $("key-form").reset();
    $("key-form").hidden = true;
    then();
  });
}

async function call(route, query, { headers = {}, ...options }) {
  const sentKey = key;
  // A header holds bytes.
  const token = String.fromCharCode(...new TextEncoder().encode(sentKey));
  if (token) headers.authorization = `Bearer ${token}`;
  const response = await fetch(route + query, { ...options, headers, cache: "no-store" });
  if (response.ok) {
    if (route === refusedRoute) $("key-form").hidden = true;
    return response;
  }
  const { error } = await response.json().catch(() => ({}));
  const refusal = new Refusal(response, error?.message ?? `HTTP ${response.status}.`);
  if (refusal.wantsKey && sentKey === key) {
    refusedRoute = route;
    askForKey(!key && response.status === 401 ? WANTED : refusal.message);
  }
  throw refusal;
}

function askForKey(reason) {
  show($("key-reason"), reason);
  if (!$("key-form").hidden) return;
  $("key-form").hidden = false;
  $("key").focus();
}

function inStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // The browser blocks storage, so the key lasts until the page is left.
  }
}

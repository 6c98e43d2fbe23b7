// Times and ages, on the server's clock and in the reader's time zone.

import { h } from "./dom.js";

let serverIsAheadBy = 0;

/** @param {string} serverNow */
export function setClock(serverNow) {
  serverIsAheadBy = Date.parse(serverNow) - Date.now();
}

export const now = () => Date.now() + serverIsAheadBy;

/** The two largest units, such as "3m 20s". @param {number} milliseconds */
export function duration(milliseconds) {
  const seconds = Math.max(0, Math.floor(milliseconds / 1000));
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (minutes === 0) return `${seconds}s`;
  if (hours === 0) return `${minutes}m ${seconds % 60}s`;
  if (hours < 24) return `${hours}h ${minutes % 60}m`;
  return `${Math.floor(hours / 24)}d ${hours % 24}h`;
}

/** Drops what is below a second from a duration that the server has worded. @param {string} text */
export function roughly(text) {
  const parts = text.split(" ").filter((part) => !/\d(ms|us|µs|ns)$/.test(part));
  return parts.join(" ") || "under 1s";
}

/** @type {Intl.DateTimeFormatOptions} */
const TIME_OF_DAY = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
const TODAY = new Intl.DateTimeFormat(undefined, TIME_OF_DAY);
const OTHER_DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", ...TIME_OF_DAY });

/** The time of day, with the date unless that is today. @param {string | number} time */
export function clock(time) {
  const date = new Date(time);
  if (Number.isNaN(date.getTime())) return String(time);
  const isToday = date.toDateString() === new Date(now()).toDateString();
  const exact = date.toISOString();
  return h("time", { datetime: exact, title: exact }, (isToday ? TODAY : OTHER_DAY).format(date));
}

/** How long ago that was. @param {string} time */
export function age(time) {
  return h("time", { datetime: time, title: `Since ${time}` }, duration(now() - Date.parse(time)));
}

/** Such as "22:00:00 (in 3h 5m)". @param {string | number} time */
export function moment(time) {
  const left = new Date(time).getTime() - now();
  const distance = left > 0 ? `in ${duration(left)}` : `${duration(-left)} ago`;
  return [clock(time), " ", h("span", { class: "distance" }, `(${Math.abs(left) < 1000 ? "now" : distance})`)];
}

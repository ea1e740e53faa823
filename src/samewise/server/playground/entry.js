import "./playground/page.js";

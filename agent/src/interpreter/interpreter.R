# The guest's lasting R interpreter. Descriptor 3 is a socket to the agent; `Cell::encode` in runner.rs gives a cell's form.

local({
  MESSAGE <- 0L
  DATA <- 3L
  END <- 4L
  INTERRUPTIBLE <- 255L
  CHUNK <- 65536L
  MAX_RESULT <- 32 * 2^20

  # R cannot use a descriptor by its number. Each `cat` is deaf to the interrupts that are meant for cells.
  from_agent <- pipe("trap '' INT; exec cat <&3", "rb")
  to_agent <- pipe("trap '' INT; exec cat >&3", "wb")

  send <- function(kind, payload = raw()) {
    writeBin(c(as.raw(kind), writeBin(length(payload), raw(), endian = "little"), payload), to_agent)
    flush(to_agent)
  }
  receive_number <- function() {
    number <- readBin(from_agent, "integer", endian = "little")
    if (length(number) == 0) quit(save = "no")
    number
  }
  receive_text <- function() `Encoding<-`(rawToChar(readBin(from_agent, "raw", receive_number())), "UTF-8")
  receive_variables <- function() {
    variables <- list()
    for (index in seq_len(receive_number())) {
      name <- receive_text()
      variables[[name]] <- receive_text()
    }
    variables
  }
  set_variables <- function(variables) if (length(variables) > 0) do.call(Sys.setenv, as.list(variables))

  json <- function(text) {
    text <- gsub('(["\\\\])', "\\\\\\1", iconv(enc2utf8(text), "UTF-8", "UTF-8", sub = "?"))
    for (code in 1:31) text <- gsub(intToUtf8(code), sprintf("\\u%04x", code), text, fixed = TRUE)
    paste0('"', text, '"')
  }
  publish <- function(fields) {
    bytes <- charToRaw(paste0("{", fields, "}"))
    if (length(bytes) > MAX_RESULT) stop("a result may take 32 MiB", call. = FALSE)
    for (start in seq(1L, length(bytes), CHUNK)) send(DATA, bytes[start:min(start + CHUNK - 1L, length(bytes))])
    send(END)
  }

  plots <- file.path(tempdir(), "plots")
  dir.create(plots)
  options(warn = 1, device = function(...) png(file.path(plots, "%05d.png"), 800, 600))
  publish_plots <- function() {
    for (device in grDevices::dev.list()) {
      if (isTRUE(startsWith(as.character(attr(.Devices[[device]], "filepath")), plots))) grDevices::dev.off(device)
    }
    for (path in list.files(plots, full.names = TRUE)) {
      picture <- system2("base64", c("-w0", shQuote(path)), stdout = TRUE)
      unlink(path)
      publish(paste0('"is_main_result":false,"text":"plot","png":"', picture, '"'))
    }
  }

  run <- function(code) {
    expressions <- parse(text = code, keep.source = FALSE, encoding = "UTF-8")
    for (index in seq_along(expressions)) {
      outcome <- withVisible(eval(expressions[[index]], globalenv()))
      if (!outcome$visible) next
      if (index < length(expressions)) {
        print(outcome$value)
      } else if (length(lines <- utils::capture.output(print(outcome$value))) > 0) {
        publish(paste0('"is_main_result":true,"text":', json(paste(lines, collapse = "\n"))))
      }
    }
    publish_plots()
    ""
  }
  failure <- function(name, value) {
    sprintf('"error":{"name":%s,"value":%s,"traceback":""}', json(name), json(substr(value, 1, 50000)))
  }

  serve <- function() {
    seed <- receive_text()
    code <- receive_text()
    set_variables(receive_variables())
    passing <- receive_variables()
    before <- if (length(passing) > 0) Sys.getenv(names(passing), unset = NA, names = TRUE) else character()
    set_variables(passing)
    if (nzchar(seed)) set.seed(as.integer(seed))
    # An interrupt that came after the last cell is not meant for this one.
    tryCatch(allowInterrupts(Sys.sleep(0)), interrupt = function(condition) NULL)
    outcome <- tryCatch(
      allowInterrupts({
        send(INTERRUPTIBLE)
        run(code)
      }),
      error = function(condition) failure(class(condition)[[1]], conditionMessage(condition)),
      interrupt = function(condition) failure("Interrupt", "the cell was interrupted")
    )
    if (anyNA(before)) Sys.unsetenv(names(before)[is.na(before)])
    set_variables(before[!is.na(before)])
    outcome
  }

  outcome <- ""
  suspendInterrupts(repeat {
    flush(stdout())
    send(MESSAGE, charToRaw(paste0('{"evaluation":{', outcome, "}}")))
    outcome <- serve()
  })
})

// The guest's lasting Java interpreter, on JShell. Standard input is a socket to the agent; `Cell::encode` in runner.rs
// gives a cell's form.

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.*;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.*;
import java.util.stream.Collectors;
import jdk.jshell.*;
import jdk.jshell.execution.LocalExecutionControl;
import jdk.jshell.spi.*;

public class Interpreter {
  static final int MESSAGE = 0, DATA = 3, END = 4, INTERRUPTIBLE = 255;
  static final int CHUNK = 64 << 10, MAX_RESULT = 32 << 20, MAX_ERROR = 50_000;
  static final DataInputStream fromAgent = new DataInputStream(new FileInputStream(FileDescriptor.in));
  static final OutputStream toAgent = new FileOutputStream(FileDescriptor.in);

  /** Runs snippets in this process, and keeps the last value itself. JShell would give it only as source text. */
  public static class Executor extends LocalExecutionControl implements ExecutionControlProvider {
    volatile Object value;

    @Override
    protected String invoke(java.lang.reflect.Method method) throws Exception {
      var holder = Executor.class.getMethod("call");
      pending = () -> value = method.invoke(null);
      try {
        return super.invoke(holder);
      } finally {
        pending = null;
      }
    }

    static java.util.concurrent.Callable<Object> pending;

    public static Object call() throws Throwable {
      try {
        send(INTERRUPTIBLE, new byte[0]);
        pending.call();
        return null;
      } catch (java.lang.reflect.InvocationTargetException error) {
        throw error.getCause();
      }
    }

    public String name() {
      return "forkling";
    }

    public ExecutionControl generate(ExecutionEnv environment, Map<String, String> parameters) {
      return this;
    }
  }

  static class Failure extends Exception {
    final String name;

    Failure(String name, String message) {
      super(Objects.toString(message, ""));
      this.name = name;
    }
  }

  static synchronized void send(int kind, byte[] payload) throws IOException {
    var frame = ByteBuffer.allocate(5 + payload.length).order(ByteOrder.LITTLE_ENDIAN);
    toAgent.write(frame.put((byte) kind).putInt(payload.length).put(payload).array());
  }

  static int receiveNumber() throws IOException {
    return Integer.reverseBytes(fromAgent.readInt());
  }

  static String receiveText() throws IOException {
    var bytes = new byte[receiveNumber()];
    fromAgent.readFully(bytes);
    return new String(bytes, UTF_8);
  }

  /** A JVM cannot change its environment, so variables are system properties. Returns the values that they had. */
  static Map<String, String> receiveVariables() throws IOException {
    var before = new HashMap<String, String>();
    for (int count = receiveNumber(); count > 0; count--) {
      var name = receiveText();
      before.put(name, System.setProperty(name, receiveText()));
    }
    return before;
  }

  static String json(String text) {
    var out = new StringBuilder("\"");
    text.chars().forEach(c -> out.append(c < ' ' || c == '"' || c == '\\' ? String.format("\\u%04x", c) : (char) c));
    return out.append('"').toString();
  }

  static void publish(Object value) throws IOException, Failure {
    var text = Arrays.deepToString(new Object[] {value});
    var result = "{\"is_main_result\":true,\"text\":" + json(text.substring(1, text.length() - 1)) + "}";
    var bytes = result.getBytes(UTF_8);
    if (bytes.length > MAX_RESULT) throw new Failure("ResultTooLarge", "a result may take 32 MiB");
    for (int start = 0; start < bytes.length; start += CHUNK) {
      send(DATA, Arrays.copyOfRange(bytes, start, Math.min(start + CHUNK, bytes.length)));
    }
    send(END, new byte[0]);
  }

  final Executor executor = new Executor();
  final JShell shell = JShell.builder().executionEngine(executor, Map.of()).build();
  volatile boolean isInterrupted;

  /** Returns the value of the last snippet, if that is an expression. */
  Object run(String code) throws Failure {
    Object value = null;
    while (!code.isBlank()) {
      var first = shell.sourceCodeAnalysis().analyzeCompletion(code);
      if (first.completeness() == SourceCodeAnalysis.Completeness.EMPTY) break;
      var isWhole = first.completeness().isComplete();
      executor.value = value = null;
      for (var event : shell.eval(isWhole ? first.source() : code)) {
        if (event.causeSnippet() != null) continue;
        check(event);
        var kind = event.snippet().subKind();
        if (kind == Snippet.SubKind.TEMP_VAR_EXPRESSION_SUBKIND || kind == Snippet.SubKind.VAR_VALUE_SUBKIND) {
          value = executor.value;
        }
      }
      code = isWhole ? first.remaining() : "";
    }
    return value;
  }

  void check(SnippetEvent event) throws Failure {
    if (isInterrupted) throw new Failure("InterruptedException", "the cell was interrupted");
    if (event.exception() instanceof EvalException error) {
      throw new Failure(error.getExceptionClassName(), error.getMessage());
    }
    if (event.exception() instanceof UnresolvedReferenceException error) {
      var missing = shell.unresolvedDependencies(error.getSnippet()).collect(Collectors.joining(", "));
      throw new Failure("UnresolvedReferenceException", error.getSnippet().name() + " needs " + missing);
    }
    if (event.status() == Snippet.Status.REJECTED) {
      var messages = shell.diagnostics(event.snippet()).map(found -> found.getMessage(Locale.ROOT));
      throw new Failure("CompilationException", messages.collect(Collectors.joining("\n")));
    }
  }

  String serve() throws IOException {
    receiveText(); // A seed. Java's generators take none from outside.
    var code = receiveText();
    receiveVariables();
    var before = receiveVariables();
    isInterrupted = false;
    try {
      var value = run(code);
      if (value != null) publish(value);
      return "";
    } catch (Failure failure) {
      var message = failure.getMessage().substring(0, Math.min(failure.getMessage().length(), MAX_ERROR));
      return "\"error\":{\"name\":" + json(failure.name) + ",\"value\":" + json(message) + ",\"traceback\":\"\"}";
    } finally {
      before.forEach((name, value) -> {
        if (value == null) System.clearProperty(name);
        else System.setProperty(name, value);
      });
    }
  }

  public static void main(String[] arguments) throws IOException {
    System.setIn(InputStream.nullInputStream());
    System.getenv().forEach(System.getProperties()::putIfAbsent);
    var interpreter = new Interpreter();
    sun.misc.Signal.handle(new sun.misc.Signal("INT"), signal -> {
      interpreter.isInterrupted = true;
      interpreter.shell.stop();
    });
    for (var name : List.of("io", "math", "nio.file", "util", "util.function", "util.stream")) {
      interpreter.shell.eval("import java." + name + ".*;");
    }
    for (var outcome = ""; ; outcome = interpreter.serve()) {
      System.out.flush();
      send(MESSAGE, ("{\"evaluation\":{" + outcome + "}}").getBytes(UTF_8));
    }
  }
}

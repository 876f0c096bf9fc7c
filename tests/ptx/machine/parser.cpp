// Turns the text of one .entry into a Kernel. ptxas has the say on what is well formed.
#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <unordered_map>

#include "instructions/decoding.h"

namespace ptx {
namespace {

using Word = std::string_view;

class Tokens {
 public:
  explicit Tokens(Word text) : rest_(text) { advance(); }
  Word peek() const { return current_; }
  const char* position() const { return current_.data(); }

  Word next() {
    const Word word = current_;
    if (word.empty()) throw Fault("the PTX ends early");
    advance();
    return word;
  }

  bool take(Word word) { return current_ == word && (advance(), true); }
  int64_t number() { return strtoull(next().data(), nullptr, 0); }

  void skip_line() {
    rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size()));
    advance();
  }

 private:
  static bool in_word(char c) { return isalnum(c) || c == '_' || c == '$' || c == '%' || c == '.'; }

  void advance() {
    while (!rest_.empty() && (isspace(rest_[0]) || rest_.starts_with("//")))
      rest_.remove_prefix(rest_[0] == '/' ? std::min(rest_.find('\n'), rest_.size()) : 1);
    size_t size = rest_.starts_with('-');
    while (size < rest_.size()) {
      if (in_word(rest_[size])) size += 1;
      else if (size && rest_.substr(size, 2) == "::") size += 2;
      else break;
    }
    if (rest_.starts_with('"')) size = rest_.find('"', 1) + 1;
    current_ = rest_.substr(0, std::max<size_t>(size, 1));
    rest_.remove_prefix(current_.size());
  }

  Word rest_, current_;
};

struct Variable {
  Word name;
  int bytes = 0, alignment = 0;
};

// Reads `.align 8 .b8 name[24]`. An array of unknown size has no bytes.
Variable read_variable(Tokens& tokens) {
  Variable variable;
  bool pointer = false;
  while (tokens.peek().starts_with('.')) {
    const Word word = tokens.next().substr(1);
    if (word == "ptr") pointer = true;
    else if (word == "align" && pointer) tokens.next();
    else if (word == "align") variable.alignment = tokens.number();
    else if (const auto type = type_named(word)) variable.bytes = type->bytes();
  }
  variable.alignment = std::max(variable.alignment, variable.bytes);
  variable.name = tokens.next();
  if (tokens.take("[")) {
    variable.bytes *= tokens.peek() == "]" ? 0 : tokens.number();
    tokens.next();
  }
  return variable;
}

// Returns the variable's offset in a space of which `used` bytes are taken.
int place(const Variable& variable, int& used) {
  const int offset = (used + variable.alignment - 1) / variable.alignment * variable.alignment;
  used = offset + variable.bytes;
  return offset;
}

class Parser {
 public:
  Parser(Kernel& kernel, Word entry) : kernel_(kernel), tokens_(entry), scopes_(1) {}

  void read_declarations(Word text) {
    for (Tokens tokens(text); !tokens.peek().empty();) {
      const Word word = tokens.next();
      if (word == ".shared") declare_shared(tokens);
      if (word != ".file") continue;
      const Word number = tokens.next(), path = tokens.next();
      files_[number] = path.substr(path.rfind('/') + 1, path.size() - path.rfind('/') - 2);
    }
  }

  void read_header() {
    while (!tokens_.take(".entry")) tokens_.next();
    kernel_.name = tokens_.next();
    for (Word word; (word = tokens_.next()) != "{";) {
      if (word == ".param") {
        const Variable variable = read_variable(tokens_);
        const int offset = place(variable, kernel_.parameter_bytes);
        kernel_.parameters.push_back({offset, variable.bytes});
        scopes_[0].names[variable.name] = constant(offset);
      } else if (word == ".maxntid") kernel_.most_threads = product();
      else if (word == ".reqntid") kernel_.most_threads = kernel_.required_threads = product();
      else if (word == ".minnctapersm") kernel_.fewest_blocks = tokens_.number();
      else if (word == ".maxnreg") kernel_.most_registers = tokens_.number();
    }
  }

  void read_body() {
    while (scope_ >= 0) {
      if (tokens_.take("{")) {
        scopes_.push_back({.parent = scope_});
        scope_ = scopes_.size() - 1;
      } else if (tokens_.take("}")) scope_ = scopes_[scope_].parent;
      else if (tokens_.peek().starts_with('.')) read_directive();
      else if (!tokens_.take(";")) read_statement();
    }
    if (!unsupported_.empty()) {
      std::string message = "the executor lacks";
      for (const std::string& opcode : unsupported_) message += " " + opcode;
      throw Fault(message);
    }
    for (auto [index, scope, label] : branches_) {
      while (scope > 0 && !scopes_[scope].labels.contains(label)) scope = scopes_[scope].parent;
      kernel_.code[index].target = scopes_[scope].labels.at(label);
    }
    // Dynamic shared memory follows all the static.
    for (const auto& [slot, variable] : dynamic_shared_)
      kernel_.constants.push_back(
          {slot, kSharedBase + place(variable, kernel_.static_shared_bytes)});
  }

 private:
  struct Scope {
    int parent = -1;
    std::unordered_map<Word, Operand> names;
    std::map<Word, bool> wide_families;  // %rd<9> declares the family %rd
    std::map<Word, int> labels;
  };

  int product() {
    int total = tokens_.number();
    while (tokens_.take(",")) total *= tokens_.number();
    return total;
  }

  Operand allocate(bool wide) {
    const Operand operand{kernel_.slots, wide};
    kernel_.slots += 1 + wide;
    return operand;
  }

  Operand constant(uint64_t value) {
    const auto [found, fresh] = constants_.try_emplace(value);
    if (fresh) kernel_.constants.push_back({(found->second = allocate(true)).slot, value});
    return found->second;
  }

  void declare_shared(Tokens& tokens) {
    const Variable variable = read_variable(tokens);
    shared_[variable.name] = variable;
  }

  void read_directive() {
    const Word word = tokens_.next();
    if (word == ".reg") {
      const bool wide = tokens_.next().ends_with("64");
      do {
        const Word name = tokens_.next();
        if (tokens_.take("<")) {
          scopes_[scope_].wide_families[name] = wide;
          tokens_.next(), tokens_.next();
        } else scopes_[scope_].names[name] = allocate(wide);
      } while (tokens_.take(","));
    } else if (word == ".local") {
      const Variable variable = read_variable(tokens_);
      scopes_[scope_].names[variable.name] = constant(place(variable, kernel_.local_bytes));
    } else if (word == ".shared") declare_shared(tokens_);
    else if (word == ".loc") {
      source_line_ = std::string(files_[tokens_.next()]) + ":";
      source_line_ += tokens_.peek();
      tokens_.skip_line();
    } else if (word == ".pragma") tokens_.next();
    else throw Fault("the executor lacks the directive " + std::string(word));
  }

  Operand operand_named(Word name) {
    if (isdigit(name[0]) || name[0] == '-') {
      const bool is_float = name.size() > 2 && name[0] == '0' && strchr("fFdD", name[1]);
      return constant(strtoull(name.data() + 2 * is_float, nullptr, is_float ? 16 : 0));
    }
    if (name == "_") return allocate(true);
    const Word family = name.substr(0, name.find_last_not_of("0123456789") + 1);
    for (int index = scope_; index >= 0; index = scopes_[index].parent) {
      Scope& scope = scopes_[index];
      if (const auto found = scope.names.find(name); found != scope.names.end())
        return found->second;
      if (scope.wide_families.contains(family))
        return scope.names[name] = allocate(scope.wide_families[family]);
    }
    Operand& operand = scopes_[0].names[name];
    if (name == "WARP_SZ") return operand = constant(kLanes);
    if (name[0] == '%') {
      kernel_.specials.push_back({kernel_.slots, std::string(name)});
      return operand = allocate(false);
    }
    if (!shared_.contains(name)) throw Fault("the executor lacks the symbol " + std::string(name));
    const Variable& variable = shared_[name];
    if (variable.bytes)
      return operand = constant(kSharedBase + place(variable, kernel_.static_shared_bytes));
    dynamic_shared_.push_back({kernel_.slots, variable});
    return operand = allocate(true);
  }

  Operand read_operand() {
    const bool negated = tokens_.take("!");
    Operand operand = operand_named(tokens_.next());
    operand.negated = negated;
    return operand;
  }

  void read_argument(Instruction& instruction) {
    Argument argument{int(instruction.operands.size()), 0, tokens_.peek() == "["};
    int depth = 0;
    while (depth || (tokens_.peek() != "," && tokens_.peek() != ";")) {
      if (tokens_.take("[") || tokens_.take("{")) ++depth;
      else if (tokens_.take("]") || tokens_.take("}")) --depth;
      else if (tokens_.take("+")) argument.offset = tokens_.number();
      else if (!tokens_.take(",") && !tokens_.take("|"))
        instruction.operands.push_back(read_operand());
    }
    argument.size = instruction.operands.size() - argument.first;
    instruction.arguments.push_back(argument);
  }

  void read_statement() {
    Instruction instruction;
    const char* start = tokens_.position();
    if ((instruction.guarded = tokens_.take("@"))) instruction.guard = read_operand();
    const Word word = tokens_.next();
    if (tokens_.take(":")) {
      scopes_[scope_].labels[word] = kernel_.code.size();
      return;
    }
    if (word == "bra" || word == "bra.uni") {
      instruction.flow = Flow::kBranch;
      branches_.push_back({kernel_.code.size(), scope_, tokens_.next()});
    } else if (word == "ret" || word == "exit") instruction.flow = Flow::kExit;
    while (tokens_.peek() != ";") {
      read_argument(instruction);
      tokens_.take(",");
    }
    instruction.opcode = word;
    instruction.text.assign(start, tokens_.position());
    instruction.source_line = source_line_;
    if (instruction.flow == Flow::kStraight && !decode(instruction))
      unsupported_.insert(instruction.opcode);
    kernel_.has_wgmma |= word.starts_with("wgmma");
    kernel_.code.push_back(std::move(instruction));
  }

  Kernel& kernel_;
  Tokens tokens_;
  std::vector<Scope> scopes_;
  int scope_ = 0;
  std::unordered_map<uint64_t, Operand> constants_;
  std::map<Word, Variable> shared_;
  std::vector<std::pair<uint32_t, Variable>> dynamic_shared_;
  std::vector<std::tuple<size_t, int, Word>> branches_;  // instruction, scope and label
  std::map<Word, Word> files_;
  std::string source_line_;
  std::set<std::string> unsupported_;
};

}  // namespace

std::unique_ptr<Kernel> parse_kernel(std::string_view declarations, std::string_view entry) {
  auto kernel = std::make_unique<Kernel>();
  Parser parser(*kernel, entry);
  parser.read_declarations(declarations);
  parser.read_header();
  parser.read_body();
  contract_products(*kernel);
  return kernel;
}

}  // namespace ptx
